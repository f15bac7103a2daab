"""acatool's speed beside the plain twins of the tests. Run `python -m benchmarks`."""
