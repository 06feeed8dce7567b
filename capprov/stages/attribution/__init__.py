"""The attribution stages."""
