from acatool.evaluation.scoring import Bin as Bin  # SHIM
from acatool.evaluation.scoring import calibration_error as calibration_error  # SHIM
from acatool.evaluation.scoring import mutual_information as mutual_information  # SHIM
from acatool.evaluation.scoring import reliability_bins as reliability_bins  # SHIM
from acatool.evaluation.scoring import separation as separation  # SHIM
