# Which sources of the Pile support each benchmark, in a model that was trained on the Pile? All of it is on the Hub.
#
#   capprov run studies/pile.yaml
#
# It was tested against a local server with the Hub's layout, and not against the Hub's own data sets.
name: pile
corpus:
  paths: [hf://datasets/NeelNanda/pile-10k/data/*.parquet]  # the first 10,000 documents of the Pile (Gao et al. 2020)
  fields: {id: null, text: text}
labels:
  topic: meta.pile_set_name
  format: null
  skip_unknown: true
  taxonomy:
    topics: [
      ArXiv, BookCorpus2, Books3, DM Mathematics, Enron Emails, EuroParl, FreeLaw, Github, Gutenberg (PG-19), HackerNews,
      NIH ExPorter, OpenSubtitles, OpenWebText2, PhilPapers, Pile-CC, PubMed Abstracts, PubMed Central, StackExchange,
      USPTO Backgrounds, Ubuntu IRC, Wikipedia (en), YoutubeSubtitles,
    ]
model: {documents: EleutherAI/pythia-70m}  # any larger Pythia also fits this study
sample: {docs_per_bin: 48, wave_size: 48, min_tokens: 64}
evaluation: {form: cloze, shots: 0}  # a model this small cannot pick letters, and is near chance even so
benchmarks:
  arc_challenge: {kind: arc_challenge}
  medicine: {kind: mmlu, subjects: college_medicine}
  programming: {kind: mmlu, subjects: high_school_computer_science}
