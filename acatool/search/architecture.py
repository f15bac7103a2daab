from acatool.search.model import ArchitectureParameters as ArchitectureParameters  # SHIM
from acatool.search.model import by_kind as by_kind  # SHIM
