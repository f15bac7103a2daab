from acatool.data.seen import MOST_ASKED as MOST_ASKED  # SHIM
from acatool.data.seen import near_copies as near_copies  # SHIM
