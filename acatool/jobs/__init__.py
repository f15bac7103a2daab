"""Whole jobs: each turns the options of a command into a folder of results."""
