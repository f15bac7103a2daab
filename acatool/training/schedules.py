from acatool.training.optimiser import learning_rate_at as learning_rate_at  # SHIM
