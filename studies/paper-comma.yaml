# The paper's second ecosystem: Comma-2T on the Common Pile, with the settings of paper-final.yaml. Comma is a base
# model, so compare its maps with the `base` ones of paper-query-models.yaml. Neither has been run at this scale.
# ToMBench and NegotiationToM are not on the Hub: download them, and name their folders in TOMBENCH and NEGOTIATIONTOM.
name: paper-comma
corpus:
  paths: ["${COMMON_PILE:-hf://datasets/common-pile/comma_v0.1_training_dataset}/*/*.jsonl.gz"]
  fields: {id: null}  # the records have only a text, so the classifiers without URLs label them
  token_count: estimate
labels: {source: classifier, trust_remote_code: true, scope: sample, max_docs: 20000000}
model: {documents: common-pile/comma-v0.1-2t}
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
queries: {objective: answer, variant: base}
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
