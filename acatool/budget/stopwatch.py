from acatool.deploy.latency import BURST_SECONDS as BURST_SECONDS  # SHIM
from acatool.deploy.latency import COMMAND_SECONDS as COMMAND_SECONDS  # SHIM
from acatool.deploy.latency import Stopwatch as Stopwatch  # SHIM
from acatool.deploy.latency import latency_of as latency_of  # SHIM
from acatool.deploy.latency import time_by_command as time_by_command  # SHIM
