# A capprov study. Relative paths start here, and "${VAR}" expands. `capprov reference` describes every key.
{% set notes = {
  "file_share": "a first look at this share of each folder's files; remove it to read them all",
  "encoding": "of the files that are not Unicode; a benchmark takes this key too",
  "preset": "URLs and topics come from each record's metadata",
  "chat_template": "the model's template refuses these chats, so their turns are joined as plain text",
  "missing_ids": "some records have no id, and take the hash of their text",
  "scope": "labels only until the bins are full; `all` draws the same sample, and counts bin sizes exactly",
  "max_docs": "rare bins stay short after so many; remove it with `scope`, and raise it with docs_per_bin",
  "skip_unknown": "documents with a label that is not listed have no bin, and are counted",
} %}
{% macro lines(section) %}
{% for key, value in section.items() if key != "taxonomy" %}
  {{ key }}: {{ value | quoted }}{{ "  # " + notes[key] if key in notes else "" }}
{% endfor %}
{% endmacro %}
name: {{ name | quoted }}

corpus:
  # Files, folders or globs, also under hf:// and s3://. JSONL, Parquet, Arrow, CSV or text, plain or compressed.
  paths: {{ paths | quoted }}
  fields: {{ fields | quoted }}  # dotted paths; a null id is the hash of the text
{{ lines(corpus) }}
labels:
  # The map's two axes, whatever they hold. Each is a field, `zero_shot` (a small embedding model), `classifier`
  # (WebOrganizer's) or null. `init --group-by FIELD` and `init --clusters N` find others.
{{ lines(labels) -}}
{% if labels.taxonomy %}
  taxonomy:  # as found in the records that were read; add any that are missing
{% for axis, names in labels.taxonomy.items() %}
    {{ axis }}:{{ " " + names if names is string else "" }}
{% for label in names if names is not string %}
      - {{ label | quoted }}
{% endfor %}
{% endfor %}
{% endif %}

{% if model %}
model:
  documents: {{ model | quoted }}  # the model that was trained on the corpus: a Hub id or a folder
{% else %}
# Without a model there are forecasts and mixtures for a new one. For maps, name the one that was trained on the corpus.
# model: {documents: my-org/my-model}
{% endif %}
{% if query_model %}
  queries: {{ query_model | quoted }}  # answers the benchmarks; it needs the same shapes. Maps are steadier without it.
{% endif %}

{% if whole %}
sample:
  docs_per_bin: {{ whole }}  # the corpus is small, so all of it is scored; lower this for a shorter run
{% else %}
sample:  # this makes a first run short, and its map noisy; the report says what to raise
  docs_per_bin: {{ per_bin }}
  wave_size: {{ per_bin }}  # raising docs_per_bin by a multiple of this scores only the new documents; use 500 on a cluster
{% endif %}

benchmarks:
  # Your own files, or built-in kinds such as socialiqa, mmlu_stem, arc_challenge and gsm8k. A built-in one comes from
  # the Hub unless it has a path, and gives 100 items unless it has a `limit`.
{% for name, benchmark in benchmarks.items() %}
  {{ name | quoted }}: {kind: {{ benchmark.kind }}{% if benchmark.path %}, path: {{ benchmark.path | quoted }}{% endif %}{% if benchmark.behaviour %}, behaviour: {{ benchmark.behaviour }}{% endif %}}
{% endfor %}

# To have a training mixture in the report and the UI; the command mix makes one without this:
# mixtures: {first: {targets: [{{ benchmarks | first | quoted }}], tokens: {{ budget ~ "}}" }}

# To test the map by forgetting each benchmark's two leading topics:
# unlearning: {top_topics: 2, trainer: {learning_rate: 1.0e-4, max_steps: 100, max_tokens: 128}}
