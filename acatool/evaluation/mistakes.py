from acatool.evaluation.by_class import DetailFiles as DetailFiles  # SHIM
from acatool.evaluation.by_class import mistakes as mistakes  # SHIM
