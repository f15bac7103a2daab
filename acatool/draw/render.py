from acatool.draw.cells import render as render  # SHIM
