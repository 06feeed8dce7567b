"""The corpus stages."""
