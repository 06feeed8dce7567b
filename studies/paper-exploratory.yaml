# The paper's exploratory study (Matlin et al., arXiv 2606.19625): 500 documents a bin, no preconditioner, and the
# method draft's four benchmarks. It needs a cluster, and has not been run at this scale.
# docs/scale.md has its cost. DOLMA3 can name a local or S3 copy. The final study reuses its scan and labels.
name: paper-exploratory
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
sample: {docs_per_bin: 500, min_tokens: 512, seed: 42}
attribution:
  method: trackstar
  window: start
  top_k: 100
  precision: auto  # bf16 on an H100, if the model passes a trial. Write fp32 for the paper's arithmetic.
  max_tokens: 1024
  projections: 1
  preconditioner: null
queries: {objective: answer}
benchmarks:
  socialiqa: {kind: socialiqa, split: train, limit: 10000}
  mmlu_social_sciences: {kind: mmlu_social_sciences, limit: null}
  gsm8k: {kind: gsm8k, limit: null}
  mmlu_stem: {kind: mmlu_stem, limit: null}
compute:
  volume: 1Ti
  stages:
    bloom_slices: {partitions_per_pod: 1}  # each reads every id
