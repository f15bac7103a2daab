"""How well a net does: accuracy, results by class, calibration and comparisons."""
