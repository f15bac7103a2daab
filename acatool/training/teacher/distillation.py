from acatool.training.distillation import DistillationTargets as DistillationTargets  # SHIM
from acatool.training.distillation import Head as Head  # SHIM
from acatool.training.distillation import Teacher as Teacher  # SHIM
from acatool.training.distillation import open_teacher as open_teacher  # SHIM
from acatool.training.distillation import teacher_warnings as teacher_warnings  # SHIM
