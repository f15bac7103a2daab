"""Each edge's share of a network's latency, from onnxruntime's profile of the whole file.

An edge that was timed alone would pay for changes of memory layout that it never makes in the net.
"""

import json
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import onnx

from acatool.deploy.export import to_onnx_with_graph
from acatool.deploy.graph import INPUT, Graph
from acatool.deploy.runtime import load_on_cpu, random_pixels, time_warm_runs, using_threads
from acatool.genotype.edits import EdgeName
from acatool.nets.cells.target import CellArchitecture, TargetNet
from acatool.plan.inspection import MedianTime
from acatool.plan.network import Plan
from acatool.store.opening import random_model

RUNS, WARM_UPS, SECONDS = 20, 3, 0.5
QUARTILES = (25, 50, 75)
NODE_NUMBER = re.compile(r"[a-z]+_(\d+)")  # onnxruntime's names begin with ours
Event = Mapping[str, Any]


def _our_node(event: Event, graph: Graph) -> int | None:
    """Return the number of the node in our graph that onnxruntime has made this one from."""
    found = NODE_NUMBER.search(event["name"])
    if not found or event["args"]["op_name"].startswith("Reorder"):
        return None
    number = int(found[1])
    # A convolution that has absorbed the Add or the ReLU after it takes that node's name.
    while "Conv" in event["args"]["op_name"] and graph.nodes[number].op_type in ("Add", "Relu"):
        number = int(graph.nodes[number].input[0].rpartition("_")[2])
    return number


def _profiled_runs(content: bytes, pixels: Any) -> Iterator[list[Event]]:
    """Yield the events of the nodes in each run, after a warm-up."""
    with tempfile.TemporaryDirectory() as folder:
        session = load_on_cpu(content, profile=Path(folder, "profile"))
        for _ in range(WARM_UPS + RUNS):
            session.run(None, {INPUT: pixels})
        events = json.loads(Path(session.end_profiling()).read_bytes())
    nodes = [event for event in events if event["name"].endswith("_kernel_time")]
    each = len(nodes) // (WARM_UPS + RUNS)
    for run in range(WARM_UPS, WARM_UPS + RUNS):
        yield nodes[run * each : (run + 1) * each]


def _measured(times: Any) -> MedianTime:
    low, middle, high = np.percentile(times, QUARTILES).tolist()
    return MedianTime(middle, (high - low) / 2)


def _whole_latency(proto: onnx.ModelProto, pixels: Any) -> list[float]:
    session = load_on_cpu(proto.SerializeToString())
    return time_warm_runs(lambda: session.run(None, {INPUT: pixels}), SECONDS)


def edge_latencies(plan: Plan) -> tuple[MedianTime, dict[EdgeName, MedianTime]]:
    """Time one image through a plan's ONNX file on one CPU thread: the whole, and each edge.

    The profiler slows every node down, so its times are scaled to add up to a run without it.
    """
    model = random_model(CellArchitecture(plan), 0)
    assert isinstance(model.net, TargetNet)
    proto, graph = to_onnx_with_graph(model)
    edges = model.net.edges_by_name()
    owners = {node: name for name in edges for edge in edges[name] for node in graph.spans[edge]}
    pixels = random_pixels(1, plan.shape.input).numpy()
    microseconds: dict[EdgeName | None, Any] = defaultdict(lambda: np.zeros(RUNS))
    with using_threads(1):
        whole = _measured(_whole_latency(proto, pixels))
        for run, events in enumerate(_profiled_runs(proto.SerializeToString(), pixels)):
            for event in events:
                node = _our_node(event, graph)
                microseconds[None if node is None else owners.get(node)][run] += event["dur"]
    scale = whole.milliseconds / median(np.sum(list(microseconds.values()), axis=0))
    return whole, {name: _measured(scale * microseconds[name]) for name in edges}
