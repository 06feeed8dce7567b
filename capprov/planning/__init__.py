"""Before a study runs: writing its file, and estimating its cost."""
