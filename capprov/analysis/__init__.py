"""Bin statistics, their noise and their contrasts."""
