from acatool.evaluation.results import ClassResult as ClassResult  # SHIM
from acatool.evaluation.results import DetailFiles as DetailFiles  # SHIM
from acatool.evaluation.results import by_class as by_class  # SHIM
from acatool.evaluation.results import mistakes as mistakes  # SHIM
