from acatool.training.teacher.distillation import Head as Head  # SHIM
