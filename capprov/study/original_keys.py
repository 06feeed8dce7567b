"""The keys that recipes hold even at their defaults, since the first release's did. Never add to them."""

ORIGINAL_KEYS = {
    "AnalysisSettings": "draws seed top_bins consensus lexical_docs_per_bin",
    "AttributionSettings": "max_tokens max_query_tokens projections projection_dim preconditioner normalization "
    "precision engine keep_index top_k query_top_k allow_partial batch_tokens "
    "checkpoint_seconds",
    "AxisSettings": "source field confidence probabilities model url_model max_tokens known_answer",
    "BenchmarkSettings": "kind path dataset config split subjects columns include exclude limit seed shots_path "
    "shots_split tier domain capability evaluation queries",
    "Columns": "id question prompt choices fixed_choices answer answer_is shuffle completion rationale subset",
    "CorpusSettings": "paths preset fields missing_ids skip_bad_rows max_line_mb dedup token_count files_per_batch",
    "CustomLabel": "name aliases description",
    "EvaluationSettings": "enabled form shots metric chat_template precision max_tokens repeats temperature top_p "
    "max_new_tokens seed batch_tokens",
    "ExampleSettings": "seed topics epochs",
    "FieldSettings": "id text url",
    "GuardSettings": "benchmark items floor",
    "KnownAnswer": "text label",
    "LabelSettings": "source topic format taxonomy skip_unknown trust_remote_code",
    "ModelSettings": "documents queries trust_remote_code",
    "PreconditionerSettings": "docs docs_per_partition downweight_components damping",
    "QuerySettings": "compare_variants",
    "QueryStyle": "variant form shots chat_template reasoning_tokens",
    "ReportSettings": "include_documents documents_per_cell excerpt_chars",
    "SampleSettings": "docs_per_bin tokens_per_bin proportional_docs min_tokens seed wave_size",
    "Study": "name corpus labels model sample attribution benchmarks probes evaluation queries analysis report "
    "unlearning compute schedule example",
    "TaxonomySettings": "topics formats",
    "TrainerSettings": "method retain_weight learning_rate adapt_rate_every clip batch_size max_tokens max_steps "
    "check_every check_docs evaluate_every lora_rank lora_alpha lora_dropout lora_modules "
    "precision gradient_checkpointing batch_tokens checkpoint_seconds",
    "UnlearningSettings": "experiments seeds guides topics top_topics group_sizes guided_topics rank_topics_by "
    "topic_order top_k forget_docs retain_docs min_docs probes held_out guard trainer",
    "_Repeat": "original",
}
