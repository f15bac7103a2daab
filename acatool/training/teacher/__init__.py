"""A frozen pretrained model, what it says of each image, and a small head on top of that."""
