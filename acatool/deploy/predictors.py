from acatool.deploy.predict import open_predictor as open_predictor  # SHIM
