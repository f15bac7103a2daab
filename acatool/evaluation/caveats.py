from acatool.evaluation.results import accuracy_interval as accuracy_interval  # SHIM
from acatool.evaluation.results import flip_warnings as flip_warnings  # SHIM
from acatool.evaluation.results import near_copy_warnings as near_copy_warnings  # SHIM
