"""The yardsticks: accuracy against outside truth, and speed as ratios measured in one run."""
