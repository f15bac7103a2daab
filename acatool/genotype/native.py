from acatool.genotype.formats import from_dict as from_dict  # SHIM
from acatool.genotype.formats import to_dict as to_dict  # SHIM
from acatool.genotype.formats import to_json as to_json  # SHIM
from acatool.genotype.sources import save as save  # SHIM
