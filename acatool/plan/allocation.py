from acatool.plan.operations import fixed_refill as fixed_refill  # SHIM
