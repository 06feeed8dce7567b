# The built-in example. Its corpus, model and benchmarks are all synthetic: they are generated on the first run, and
# each benchmark tests something that only one bin teaches. The results say nothing about any real model.
name: synthetic-example

example: {seed: 0}                     # generates the inputs into the folder that ${EXAMPLE} names

corpus:
  paths: ["${EXAMPLE}/corpus/data/*/*.jsonl.zst"]
  preset: dolma3                       # URLs and labels are in each record's metadata

model:
  documents: "${EXAMPLE}/model"        # a small OLMo 3, trained on this corpus and nothing else

benchmarks:                            # the paper's 2 x 2 design
  social_reasoning:                    # which feeling an action shows
    {kind: jsonl, path: "${EXAMPLE}/benchmarks/social_reasoning.jsonl", domain: social, capability: reasoning}
  social_knowledge:                    # how invented peoples greet
    {kind: jsonl, path: "${EXAMPLE}/benchmarks/social_knowledge.jsonl", domain: social, capability: knowledge}
  stem_reasoning:                      # what a treatment does to metal
    {kind: jsonl, path: "${EXAMPLE}/benchmarks/stem_reasoning.jsonl", domain: stem, capability: reasoning}
  stem_knowledge:                      # what invented minerals do
    {kind: jsonl, path: "${EXAMPLE}/benchmarks/stem_knowledge.jsonl", domain: stem, capability: knowledge}

unlearning:                            # a small set of runs, so that the demo stays within minutes
  experiments: [single_topic, within_topic]
  topics:                              # the four that hold a planted bin and two others; leave this out for all 24
    [social_life, history_and_geography, industrial, science_math_and_technology, games, health]
  guides: [social_reasoning, stem_knowledge]
  rank_topics_by: damage
  guided_topics: 1
  top_k: 4
  trainer: {learning_rate: 3e-3, max_steps: 50, check_every: 5, check_docs: 16, evaluate_every: 25, max_tokens: 128}
