"""The unlearning stages."""
