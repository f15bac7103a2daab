from acatool.search.model import Searched as Searched  # SHIM
