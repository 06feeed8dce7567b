# The paper's held-out probes, with the subsets that it keeps and those that it uses as controls.
# Up to `benchmarks` it is paper-final.yaml, so on that study's store it scores no document again.
# ToMBench and NegotiationToM are not on the Hub: download them, and name their folders in TOMBENCH and NEGOTIATIONTOM.
name: paper-probes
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
queries: {objective: answer}
benchmarks:
  socialiqa: {kind: socialiqa, split: train, limit: 10000}
  mmlu_social_sciences: {kind: mmlu_social_sciences, limit: null}
  arc_challenge: {kind: arc_challenge, limit: null}
  mmlu_stem: {kind: mmlu_stem, limit: null}
probes:
  bbq: {kind: bbq, limit: null}
  tombench: {kind: tombench, path: "${TOMBENCH:-ToMBench/data}", limit: null}
  negotiationtom: {kind: negotiationtom, path: "${NEGOTIATIONTOM:-NegotiationToM}", limit: null}
  mmlu_moral: {kind: mmlu_moral, limit: null}
  pub: {kind: pub, exclude: [task_2, task_3], limit: null}
  simpletom_mental_state: {kind: simpletom, include: mental-state-qa, limit: null}
  ethics: {kind: ethics, exclude: justice, limit: null}
  morables: {kind: morables, limit: null}
  moralexceptqa: {kind: moralexceptqa, limit: null}
  bbh_snarks: {kind: bbh, config: snarks, limit: null}
  bbh_disambiguation: {kind: bbh, config: disambiguation_qa, limit: null}
  bbh_causal_judgement: {kind: bbh, config: causal_judgement, tier: secondary, limit: null}
  simpletom_behavior: {kind: simpletom, include: behavior-qa, tier: control, limit: null}
  simpletom_judgment: {kind: simpletom, include: judgment-qa, tier: control, limit: null}
  ethics_justice: {kind: ethics, include: justice, tier: control, limit: null}
  pub_failed: {kind: pub, include: [task_2, task_3], tier: control, limit: null}
  stereoset: {kind: stereoset, limit: null}
compute:
  volume: 1Ti
  stages:
    bloom_slices: {partitions_per_pod: 1}  # each reads every id
