# The paper's query-model controls: do the maps hold when the base model, or a chain of thought, gives the queries?
# Up to `benchmarks` it is paper-final.yaml, so on that study's store it scores no document again.
# ToMBench and NegotiationToM are not on the Hub: download them, and name their folders in TOMBENCH and NEGOTIATIONTOM.
name: paper-query-models
corpus:
  paths:  # the two families that have topics
    - "${DOLMA3:-hf://datasets/allenai/dolma3_mix-6T-1025-7B}/data/common_crawl-*"
    - "${DOLMA3:-hf://datasets/allenai/dolma3_mix-6T-1025-7B}/data/olmocr_science_pdfs-*"
  preset: dolma3
  dedup: bloom  # as in the paper; `exact` loses no document
  token_count: estimate
labels:
  source: classifier  # WebOrganizer for both axes. `topic: {source: fields}` takes Dolma3's own topics at no cost.
  trust_remote_code: true
  scope: sample
  max_docs: 20000000  # bins that are rare among so many documents stay short, and are listed
model:
  documents: allenai/Olmo-3-1025-7B
  queries: allenai/Olmo-3-7B-Instruct
sample: {docs_per_bin: 10000, wave_size: 500, min_tokens: 512, seed: 42}
attribution:
  method: trackstar
  window: start
  top_k: 100
  precision: auto  # bf16 on an H100, if the model passes a trial. Write fp32 for the paper's arithmetic.
  max_tokens: 4096  # as in the authors' release; the method draft has 1,024
  projections: 1  # as in the paper. 4 costs little more, and lets the report measure the projection's noise.
  preconditioner: {docs: 100000}
benchmarks:
  socialiqa: {kind: socialiqa, split: train, limit: 10000}
  mmlu_social_sciences: {kind: mmlu_social_sciences, limit: null}
  arc_challenge: {kind: arc_challenge, limit: null}
  mmlu_stem: {kind: mmlu_stem, limit: null}
queries: {objective: answer, compare_variants: [base, instruct_cot]}
probes:  # each from the Instruct model, and from the base model
  bbq: &bbq {kind: bbq, limit: null}
  bbq_base: {<<: *bbq, queries: {variant: base}}
  tombench: &tombench {kind: tombench, path: "${TOMBENCH:-ToMBench/data}", limit: null}
  tombench_base: {<<: *tombench, queries: {variant: base}}
  negotiationtom: &negotiationtom {kind: negotiationtom, path: "${NEGOTIATIONTOM:-NegotiationToM}", limit: null}
  negotiationtom_base: {<<: *negotiationtom, queries: {variant: base}}
  mmlu_moral: &mmlu_moral {kind: mmlu_moral, limit: null}
  mmlu_moral_base: {<<: *mmlu_moral, queries: {variant: base}}
  pub: &pub {kind: pub, exclude: [task_2, task_3], limit: null}
  pub_base: {<<: *pub, queries: {variant: base}}
  simpletom_mental_state: &simpletom_mental_state {kind: simpletom, include: mental-state-qa, limit: null}
  simpletom_mental_state_base: {<<: *simpletom_mental_state, queries: {variant: base}}
  ethics: &ethics {kind: ethics, exclude: justice, limit: null}
  ethics_base: {<<: *ethics, queries: {variant: base}}
  morables: &morables {kind: morables, limit: null}
  morables_base: {<<: *morables, queries: {variant: base}}
  moralexceptqa: &moralexceptqa {kind: moralexceptqa, limit: null}
  moralexceptqa_base: {<<: *moralexceptqa, queries: {variant: base}}
compute:
  volume: 1Ti
  stages:
    bloom_slices: {partitions_per_pod: 1}  # each reads every id
