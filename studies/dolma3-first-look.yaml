# A first look at Dolma3 and OLMo-3-7B with the recommended settings, for a few hours of one H100. It has not been run.
# It reads a hundredth of the files, takes Dolma3's own topics, and scores waves until the maps are reliable.
name: dolma3-first-look
corpus:
  paths:  # the two families that have topics
    - "${DOLMA3:-hf://datasets/allenai/dolma3_mix-6T-1025-7B}/data/common_crawl-*"
    - "${DOLMA3:-hf://datasets/allenai/dolma3_mix-6T-1025-7B}/data/olmocr_science_pdfs-*"
  preset: dolma3
  file_share: 0.01
  token_count: estimate
labels:
  topic: {source: fields}
  format: {source: classifier}
  trust_remote_code: true
  scope: sample
  max_docs: 2000000
model: {documents: allenai/Olmo-3-1025-7B}
sample: {docs_per_bin: 200, wave_size: 50, until_reliability: 0.8, min_tokens: 512, seed: 42}
attribution: {max_tokens: 512, max_query_tokens: 256, preconditioner: {docs: 1000}}
benchmarks:
  socialiqa: {kind: socialiqa, limit: 1000}
  mmlu_social_sciences: {kind: mmlu_social_sciences, limit: 1000}
  arc_challenge: {kind: arc_challenge, limit: 1000}
  mmlu_stem: {kind: mmlu_stem, limit: 1000}
