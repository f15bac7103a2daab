from acatool.genotype.derive import sample as sample  # SHIM
