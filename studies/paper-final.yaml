# The paper's final study (Matlin et al., arXiv 2606.19625): up to 10,000 documents a bin in 24 x 20 shards, with the
# mixed preconditioner and queries from the Instruct model. It labels only the first documents in priority, so its rare
# bins hold the first part of the paper's sample; paper-all-labels.yaml draws all of it.
# It needs a cluster, and has not been run. docs/scale.md has its cost. DOLMA3 can name a local or S3 copy.
name: paper-final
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
  volume: 1Ti
  stages:
    bloom_slices: {partitions_per_pod: 1}  # each reads every id
    unlearning_runs: {deadline_seconds: 86400}
    followup_runs: {deadline_seconds: 86400}
