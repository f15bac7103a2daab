"""The torch modules: the target net and the super-net, both built from a plan."""
