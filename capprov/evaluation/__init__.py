"""Benchmarks, their evaluation and the queries made from them."""
