from acatool.nets.cells.supernet import call_with_cast_weights as call_with_cast_weights  # SHIM
