# The paper's own recipe: paper-final.yaml, but every unique document of Dolma3 is labelled. Rare bins then fill as far
# as the corpus allows, and bin sizes are exact. docs/scale.md has its cost, most of which is labelling.
name: paper-all-labels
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
probes:  # ToMBench and NegotiationToM are not on the Hub: download them, and add each with a `path`
  mmlu_moral: {kind: mmlu_moral, limit: null}
  bbq: {kind: bbq, limit: null}
  bbh_snarks: {kind: bbh, config: snarks, limit: null}
  bbh_disambiguation: {kind: bbh, config: disambiguation_qa, limit: null}
unlearning:
  null_control: all_topics
  experiments: [single_topic, topic_group, within_topic, within_group, global_top]
  seeds: [0, 1, 2]
  guides: [socialiqa]
  rank_topics_by: damage
  guard: {benchmark: mmlu_stem}
  trainer: {precision: bf16}
compute:
  volume: 2Ti
  stages:
    bloom_slices: {partitions_per_pod: 1}  # each reads every id
    enriched_sidecars: {deadline_seconds: 43200}
    unlearning_runs: {deadline_seconds: 86400}
    followup_runs: {deadline_seconds: 86400}
