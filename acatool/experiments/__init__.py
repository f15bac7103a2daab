"""Whole experiments, made of the other parts."""
