"""The analysis stages."""
