"""The one epoch loop, with its steps, optimisers and ways to start and finish."""
