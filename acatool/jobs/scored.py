from acatool.jobs.summary import scored_arms as scored_arms  # SHIM
