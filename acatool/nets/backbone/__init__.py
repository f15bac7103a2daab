"""A pretrained timm model, cut after any block and given a new head."""
