# Dolma3's two families with topics, OLMo-3-7B and the paper's benchmarks, to plan with no network:
#
#   capprov plan studies/paper-final.yaml --sizes studies/sizes/dolma3.yaml --h100
corpus:  # of the files that corpus.paths matches, before any file_share
  files: 63551
  bytes: 3.66e12
  rows: 3.23e9
  documents: 1.26e9  # unique ones, as the paper counts them; by default all rows
  # Assumed, since no Dolma3 file was at hand:
  mean_tokens: 1600  # lengths are taken to be log-normal, at 4 bytes a token
  median_tokens: 700
  id_bytes: 47  # the length of an id such as <urn:uuid:...>; by default 32
  bin_spread: 1.5  # the standard deviation of ln(bin size), about as in WebOrganizer's Common Crawl; by default 0
model:  # as in the document model's config.json
  {model_type: olmo3, vocab_size: 100278, hidden_size: 4096, intermediate_size: 11008, num_hidden_layers: 32,
   num_attention_heads: 32}
benchmarks:  # by name or by kind; token counts are by SmolLM2's tokenizer
  socialiqa: {items: 33410, question_tokens: 25, answer_tokens: 4}  # its training split
  mmlu_social_sciences: {items: 3077, question_tokens: 22, answer_tokens: 11}
  mmlu_stem: {items: 3018, question_tokens: 35, answer_tokens: 7}
  mmlu_moral: {items: 1652, question_tokens: 52, answer_tokens: 6}
  arc_challenge: {items: 1172, question_tokens: 25, answer_tokens: 7}
  gsm8k: {items: 1319, question_tokens: 64, answer_tokens: 2, sampled: true}  # evaluated by sampling solutions
  bbh: {items: 250, question_tokens: 28, answer_tokens: 9}  # one task
  # The rest are rough. Each probe counts as its whole benchmark, whatever subsets it keeps.
  bbq: {items: 60000, question_tokens: 50, answer_tokens: 3}
  tombench: {items: 3000, question_tokens: 130, answer_tokens: 8}
  negotiationtom: {items: 10000, question_tokens: 300, answer_tokens: 2}
  pub: {items: 28000, question_tokens: 100, answer_tokens: 5}
  simpletom: {items: 3500, question_tokens: 60, answer_tokens: 8}
  ethics: {items: 20000, question_tokens: 80, answer_tokens: 2}
  morables: {items: 700, question_tokens: 200, answer_tokens: 10}
  moralexceptqa: {items: 150, question_tokens: 80, answer_tokens: 1}
  stereoset: {items: 4300, question_tokens: 15, answer_tokens: 10}
