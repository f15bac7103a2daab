from acatool.plan.skeleton import Skeleton as Frame  # SHIM
from acatool.plan.skeleton import auxiliary_head as auxiliary_head  # SHIM
