# A map of Dolma3 and OLMo-3-7B with the default method, on as many documents as the paper scored. It has not been run.
# docs/scale.md has its estimated cost. DOLMA3 can name a local or S3 copy.
name: dolma3-map
corpus:
  paths:  # the two families that have topics
    - "${DOLMA3:-hf://datasets/allenai/dolma3_mix-6T-1025-7B}/data/common_crawl-*"
    - "${DOLMA3:-hf://datasets/allenai/dolma3_mix-6T-1025-7B}/data/olmocr_science_pdfs-*"
  preset: dolma3
  token_count: estimate
labels:
  topic: {source: fields}  # Dolma3's own, which are WebOrganizer's
  format: {source: classifier}
  trust_remote_code: true
  scope: sample
  max_docs: 50000000
model: {documents: allenai/Olmo-3-1025-7B}
sample: {docs_per_bin: 14000, wave_size: 500, min_tokens: 512, seed: 42}  # common bins make up for the rare ones
attribution: {max_tokens: 512, max_query_tokens: 256, preconditioner: {docs: 1000}}
benchmarks:
  socialiqa: {kind: socialiqa, limit: 1000}
  mmlu_social_sciences: {kind: mmlu_social_sciences, limit: 1000}
  arc_challenge: {kind: arc_challenge, limit: 1000}
  mmlu_stem: {kind: mmlu_stem, limit: 1000}
compute:
  volume: 1Ti
