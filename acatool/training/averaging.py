from acatool.training.optimiser import WeightAverage as WeightAverage  # SHIM
