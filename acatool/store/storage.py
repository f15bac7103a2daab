from acatool.store.model_file import write_model as write_model  # SHIM
from acatool.store.opening import load_model as load_model  # SHIM
from acatool.store.opening import nsa_load as nsa_load  # SHIM
from acatool.store.opening import read_model as read_model  # SHIM
from acatool.store.opening import read_stochastic as read_stochastic  # SHIM
