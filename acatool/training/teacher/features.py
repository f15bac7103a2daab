from acatool.training.teacher_features import RECOMMENDED as RECOMMENDED  # SHIM
