from acatool.kernels.backends import autocast as autocast  # SHIM
from acatool.kernels.backends import full_precision as full_precision  # SHIM
