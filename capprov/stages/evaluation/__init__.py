"""The evaluation stages."""
