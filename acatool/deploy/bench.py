from acatool.deploy.latency import Timing as Timing  # SHIM
from acatool.deploy.latency import bench as bench  # SHIM
