from acatool.store.model import ARCHITECTURES as ARCHITECTURES  # SHIM
from acatool.store.model import write_model as write_model  # SHIM
