from acatool.plan.network import AUXILIARY_SKIP as AUXILIARY_SKIP  # SHIM
from acatool.plan.network import CandidateOp as CandidateOp  # SHIM
from acatool.plan.network import MixedEdgePlan as MixedEdgePlan  # SHIM
from acatool.plan.network import MixedOpSettings as MixedOpSettings  # SHIM
from acatool.plan.network import SearchCellPlan as SearchCellPlan  # SHIM
from acatool.plan.network import SuperNetPlan as SuperNetPlan  # SHIM
from acatool.plan.network import plan_supernet as plan_supernet  # SHIM
