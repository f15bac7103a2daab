from acatool.data.batches import Augmentation as Augmentation  # SHIM
from acatool.data.batches import shift_and_flip as shift_and_flip  # SHIM
