from acatool.training.teacher.distillation import DistillationTargets as Lesson  # SHIM
