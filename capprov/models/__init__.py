"""Language models: pinning and loading them, their tokens and their cost."""
