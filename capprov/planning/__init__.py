"""Estimates of what a study will cost, before it runs."""
