"""What a genotype becomes at a given shape: each layer, width and cost, without torch."""
