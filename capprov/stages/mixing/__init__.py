"""Mixtures to train on: from the maps for more training of this model, and from word counts for a new one."""
