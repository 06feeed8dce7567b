"""From scores to maps, with how far to trust them. Arrays of bins hold NaN for an empty bin, and tables hold null."""
