from acatool.evaluation.caveats import accuracy_interval as accuracy_interval  # SHIM
from acatool.evaluation.caveats import flip_warnings as flip_warnings  # SHIM
from acatool.evaluation.caveats import near_copy_warnings as near_copy_warnings  # SHIM
