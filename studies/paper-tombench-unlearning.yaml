# The paper's held-out causal test: each topic is forgotten in turn, and ToMBench's social-pragmatic tasks are asked.
# The table `unlearning_pooled` pools those tasks and the seeds.
# Up to `benchmarks` it is paper-final.yaml, so on that study's store it scores no document again.
# ToMBench is not on the Hub: download it, and name its folder in TOMBENCH.
name: paper-tombench-unlearning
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
  pragmatic: &pragmatic
    kind: tombench
    limit: null
    path: "${TOMBENCH:-ToMBench/data}"
    include: ["Hinting*", "Faux-pas*", "Strange Story*"]
    evaluation: {form: cloze, metric: acc_uncond}
  pragmatic_per_char: {<<: *pragmatic, evaluation: {form: cloze, metric: acc_per_char}}
  false_belief: {<<: *pragmatic, include: "False Belief*"}  # the control. The paper keeps its first-order items alone.
unlearning:
  null_control: all_topics
  experiments: [single_topic]
  seeds: [0, 1, 2]
  guides: [socialiqa]
  probes: [pragmatic, pragmatic_per_char, false_belief]
  guard: {benchmark: mmlu_stem}
  trainer: {precision: bf16}
compute:
  volume: 1Ti
  stages:
    bloom_slices: {partitions_per_pod: 1}  # each reads every id
    unlearning_runs: {deadline_seconds: 86400}
