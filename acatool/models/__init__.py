"""A trained net with its classes and preprocessing: saving, opening, others' weights, scoring."""
