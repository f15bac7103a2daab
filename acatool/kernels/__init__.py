"""ReLU, convolution and batch norm as one operator, its back ends, and how devices compute."""
