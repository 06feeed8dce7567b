"""Reading, deduplicating, labelling and sampling a corpus."""
