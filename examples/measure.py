"""Print how many milliseconds one image takes through an ONNX file. It is for --measure-with:

    acatool run --data photos --max-latency 2ms --measure-with "python examples/measure.py"

Put your own runtime in `milliseconds`. To time on another machine that has this script, give its
ssh name:

    --measure-with "python examples/measure.py --host pi@camera"
"""

import argparse
import os
import statistics
import subprocess
import sys
import timeit
from pathlib import Path


def milliseconds(model: bytes) -> float:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import numpy as np
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    (images,) = session.get_inputs()
    feed = {images.name: np.random.default_rng(0).random((1, *images.shape[1:]), np.float32)}
    seconds = timeit.repeat(lambda: session.run(None, feed), number=1, repeat=220)
    return 1000 * statistics.median(seconds[20:])  # the first warm the caches up


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host", help="run there, from measure.py in the home folder")
    parser.add_argument("model", help="an ONNX file, or - for standard input")
    options = parser.parse_args()
    model = sys.stdin.buffer.read() if options.model == "-" else Path(options.model).read_bytes()
    if options.host:
        subprocess.run(["ssh", options.host, "python3 measure.py -"], input=model, check=True)
    else:
        print(milliseconds(model))
