# A study of real pages, for an estimated 40 minutes on two CPU cores.
#
#   CAPPROV_REFERENCE_DATA=/path/to/data capprov run studies/web-pages.yaml
#
# It reads the same folder as laptop.yaml. The pages are not confirmed training data of this model.
name: web-pages
corpus:
  paths: ["${CAPPROV_REFERENCE_DATA}/corpus/web_pages/*.jsonl.gz"]
labels: {source: fields, topic: topic, format: format}
model: {documents: HuggingFaceTB/SmolLM2-135M}
sample: {docs_per_bin: 14, wave_size: 14, min_tokens: 64, seed: 42}
attribution: {method: kronecker, max_tokens: 64, max_query_tokens: 256}
queries: {objective: text}  # steadier than the answers alone, in so few short pages
evaluation: {form: cloze, shots: 0}  # a model this small cannot pick letters
benchmarks:
  socialiqa: {kind: socialiqa, path: "${CAPPROV_REFERENCE_DATA}/benchmarks/socialiqa", limit: 200}
  mmlu_social_sciences: {kind: mmlu_social_sciences, path: "${CAPPROV_REFERENCE_DATA}/benchmarks/mmlu", limit: 200}
  mmlu_stem: {kind: mmlu_stem, path: "${CAPPROV_REFERENCE_DATA}/benchmarks/mmlu", limit: 200}
  arc_challenge: {kind: arc_challenge, path: "${CAPPROV_REFERENCE_DATA}/benchmarks/arc_challenge", limit: 200}
