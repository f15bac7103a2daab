from acatool.nets.cells.supernet import channel_shuffle as channel_shuffle  # SHIM
from acatool.nets.cells.supernet import channel_shuffle as shuffled_by_hand  # SHIM
