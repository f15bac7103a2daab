from acatool.genotype.sources import convert as convert  # SHIM
