"""The stages that make the model forget parts of the corpus, and measure what each benchmark loses by it."""
