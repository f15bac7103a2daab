from acatool.kernels.backends import recycled_memory as recycled_memory  # SHIM
from acatool.kernels.backends import tuned_kernels as tuned_kernels  # SHIM
