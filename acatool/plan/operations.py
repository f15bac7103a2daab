from acatool.plan.layers import LAYERS as LAYERS  # SHIM
from acatool.plan.layers import operation as operation  # SHIM
from acatool.plan.network import allocate as allocate  # SHIM
from acatool.plan.network import fixed_refill as fixed_refill  # SHIM
from acatool.plan.network import shares as shares  # SHIM
