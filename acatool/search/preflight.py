from acatool.nets.cells.custom import require_exportable as require_exportable  # SHIM
from acatool.nets.cells.custom import try_own_operations as try_own_operations  # SHIM
