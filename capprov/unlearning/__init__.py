"""The causal test: forget a region of the corpus with NGDiff, and measure the damage."""
