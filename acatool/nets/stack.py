from acatool.nets.cells.target import Stack as Stack  # SHIM
from acatool.nets.classifier import require_buildable as require_buildable  # SHIM
