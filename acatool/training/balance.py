from acatool.training.loss import cross_entropy as cross_entropy  # SHIM
from acatool.training.loss import log_shares_of as log_shares_of  # SHIM
from acatool.training.loss import name_skew as name_skew  # SHIM
