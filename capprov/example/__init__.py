"""The built-in example: a synthetic corpus, a small model trained on it, and benchmarks with a known source."""
