"""NGDiff unlearning experiments."""
