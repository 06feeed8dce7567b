"""Gradients of documents and queries, and the scores that compare them."""
