from acatool.genotype.derive import collapse_warning as collapse_warning  # SHIM
from acatool.genotype.derive import skip_share as skip_share  # SHIM
