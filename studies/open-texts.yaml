# The study of the README's picture: which of 15 openly licensed sources support two subjects of MMLU?
#
#   CAPPROV_REFERENCE_DATA=/path/to/data capprov run studies/open-texts.yaml
#
# That folder holds corpus/open_mix (JSONL with id, text and source), and MMLU's items (Hendrycks et al. 2021) as a plain
# prompt and completion. The texts are not confirmed training data of this model, so the maps say what would help it.
name: open-texts
corpus:
  paths: ["${CAPPROV_REFERENCE_DATA}/corpus/open_mix/documents.jsonl.gz"]
labels: {topic: source, format: null}
model: {documents: HuggingFaceTB/SmolLM2-135M}
evaluation: {enabled: false}  # without its choices, an item would need its answer word for word
benchmarks:
  biology: {kind: jsonl, limit: 100, path: "${CAPPROV_REFERENCE_DATA}/olmix_swarm/tasks/mmlu_college_biology.jsonl"}
  government:
    kind: jsonl
    limit: 100
    path: "${CAPPROV_REFERENCE_DATA}/olmix_swarm/tasks/mmlu_high_school_government_and_politics.jsonl"
