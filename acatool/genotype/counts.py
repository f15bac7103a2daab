from acatool.genotype.spaces import NSA_NODES as NSA_NODES  # SHIM
from acatool.genotype.spaces import NSA_STAGES as NSA_STAGES  # SHIM
