# A small real study that a laptop finishes, with SmolLM2-135M.
# At two documents a bin only a strong topic or format can show, and the bins are mostly noise. The report will say so.
#
#   CAPPROV_REFERENCE_DATA=/path/to/data capprov run studies/laptop.yaml
#
# That folder holds corpus/web_pages (JSONL with id, text, url, topic and format) and the benchmarks' upstream files.
# Without a `path`, a benchmark comes from the Hub. The pages are not confirmed training data of this model.
name: laptop
corpus:
  paths: ["${CAPPROV_REFERENCE_DATA}/corpus/web_pages/*.jsonl.gz"]
labels: {source: fields, topic: topic, format: format}
model: {documents: HuggingFaceTB/SmolLM2-135M}
sample: {docs_per_bin: 2, wave_size: 2, min_tokens: 64, seed: 42}
attribution: {method: kronecker, max_tokens: 64, max_query_tokens: 256}
queries: {objective: text}  # steadier than the answers alone, in so few short pages
evaluation: {form: cloze, shots: 0}  # a model this small cannot pick letters
benchmarks:
  socialiqa: {kind: socialiqa, path: "${CAPPROV_REFERENCE_DATA}/benchmarks/socialiqa"}
  mmlu_social_sciences: {kind: mmlu_social_sciences, path: "${CAPPROV_REFERENCE_DATA}/benchmarks/mmlu"}
  mmlu_stem: {kind: mmlu_stem, path: "${CAPPROV_REFERENCE_DATA}/benchmarks/mmlu"}
  arc_challenge: {kind: arc_challenge, path: "${CAPPROV_REFERENCE_DATA}/benchmarks/arc_challenge"}
