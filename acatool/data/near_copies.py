from acatool.data.identity import MOST_ASKED as MOST_ASKED  # SHIM
from acatool.data.identity import near_copies as near_copies  # SHIM
