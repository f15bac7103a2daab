"""Networks with stochastic architectures: one set of weights under many wirings."""
