from acatool.deploy.graph import cost_of_file as cost_of_file  # SHIM
