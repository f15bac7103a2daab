from acatool.data.images import NO_LABEL as NO_LABEL  # SHIM
