"""A stand-in GPU, on which acatool's CUDA branches run with real numbers.

All tensors stay in the host's memory. Some storages are marked, and their tensors say that they are
on cuda:0. A tape plays the CUDA graph. What CUDA would refuse, or a graph would silently freeze,
raises `CudaFault`. It knows nothing of cuDNN, streams, NCCL or the devices in a backward pass.
"""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
import torch._dynamo  # it must not be imported while torch is patched
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

GPU = torch.device("cuda", 0)
GPU_ATTRIBUTES = {"device": GPU, "is_cuda": True, "is_cpu": False}
# These bring values to the host, or have a size that depends on them.
HOST_READS = {"item", "tolist", "__bool__", "__int__", "__float__", "equal", "nonzero", "unique"}
WRITES = {"copy_", "__setitem__", "__set__"}  # into their first argument, wherever that is
ACROSS_DEVICES = {
    *WRITES,
    "__getitem__",
    "view_as",
    "expand_as",
    "_has_compatible_shallow_copy_type",
}


class CudaFault(Exception):
    """Not a RuntimeError, after which acatool would go on without a graph."""


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf)]


def is_on_gpu(tensor):
    return hasattr(tensor.untyped_storage(), "is_on_gpu")


def put_on_gpu(tree):
    for tensor in tensors_in(tree):
        tensor.untyped_storage().is_on_gpu = True
    return tree


class Tape(TorchDispatchMode):
    """Like a CUDA graph, it fixes every argument and address."""

    device, aside = torch.device("cpu"), nullcontext

    def __init__(self):
        super().__init__()
        self.recordings = self.replays = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("a value was read back")
        if op._schema.is_mutable or op is torch.ops.aten.native_batch_norm.default:
            for tensor in filter(torch.is_tensor, tree_leaves(args)):
                self.touched.append((tensor, tensor.clone()))
        result = op(*args, **kwargs or {})
        if op.namespace == "aten" and not (op.is_view or torch.Tag.inplace_view in op.tags):
            call = (op, args, kwargs or {}, result)
            self.calls.append(tree_map_only(torch.Tensor, torch.detach, call))
        return result

    @contextmanager
    def recording(self):
        self.calls, self.touched, self.recordings = [], [], self.recordings + 1
        with torch.random.fork_rng([]), self:
            yield
        with torch._C.DisableTorchFunction():
            for tensor, before in reversed(self.touched):  # recording a graph runs nothing
                tensor.data.copy_(before)

    def record(self, work):
        with self.recording():
            results = work()
        return self.replay, results

    @torch.no_grad()
    def replay(self):
        self.replays += 1
        with torch._C.DisableTorchFunction():
            self._play()

    def _play(self):
        for op, args, kwargs, result in self.calls:
            fresh = op(*args, **kwargs)
            for slot, value in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                if torch.is_tensor(slot):
                    slot.data.copy_(value)


class StandIn(TorchFunctionMode):
    """It sees every call of a torch function, and keeps track of the devices."""

    def __init__(self):
        super().__init__()
        self.is_capturing, self.tapes = False, []

    @contextmanager
    def capture(self, tape, *_):
        self.tapes.append(tape)
        with tape.recording():
            self.is_capturing = True
            try:
                yield
            finally:
                self.is_capturing = False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "_parse_to":
            return function(*args, **kwargs)
        if name == "__get__":
            return self._attribute(function, *args)
        if name == "cpu":
            return self._move(args[0], "cpu")
        if name == "to":
            return self._move(*args, **kwargs)
        return self._call(name, function, args, kwargs)

    def _attribute(self, getter, tensor):
        if not is_on_gpu(tensor):
            return getter(tensor)
        name = getattr(getter.__self__, "__name__", "")
        return GPU_ATTRIBUTES[name] if name in GPU_ATTRIBUTES else put_on_gpu(getter(tensor))

    def _move(self, tensor, *target, **options):
        if target and torch.is_tensor(like := target[0]):
            target = (GPU if is_on_gpu(like) else "cpu", like.dtype)
        device, dtype, _, layout = torch._C._nn._parse_to(*target, **options)
        to_gpu = is_on_gpu(tensor) if device is None else device.type == "cuda"
        crosses = to_gpu != is_on_gpu(tensor)
        if crosses and self.is_capturing:
            raise CudaFault("a copy between the host and the GPU under capture")
        layout = layout or torch.preserve_format
        moved = tensor.to(dtype or tensor.dtype, copy=crosses, memory_format=layout)
        return put_on_gpu(moved) if to_gpu else moved

    def _call(self, name, function, args, kwargs):
        given = tensors_in((args, kwargs))
        on_host = [tensor for tensor in given if not is_on_gpu(tensor)]
        runs_on_gpu = len(on_host) < len(given)
        if runs_on_gpu:
            self._check_devices(name, args, on_host)
        if kwargs.get("device") is not None:
            runs_on_gpu = torch.device(kwargs["device"]).type == "cuda"
            kwargs["device"] = "cpu"
        if runs_on_gpu and kwargs.get("generator") is not None:
            raise CudaFault(f"{name} draws for the GPU from a generator on the host")
        if self.is_capturing:
            self._check_capture(name, args, on_host)
        result = function(*args, **kwargs)
        if self.is_capturing and tensors_in(result) and not runs_on_gpu:
            raise CudaFault(f"{name} runs on the host under capture")
        return put_on_gpu(result) if runs_on_gpu and name not in WRITES else result

    def _check_devices(self, name, args, on_host):
        if name in ("numpy", "__array__"):
            raise CudaFault("numpy cannot read the GPU")
        if name in ("__getitem__", "__setitem__") and not is_on_gpu(args[0]):
            if any(map(is_on_gpu, tensors_in(args[1]))):
                raise CudaFault("an index on the GPU into a tensor on the host")
        elif name not in ACROSS_DEVICES and any(tensor.ndim for tensor in on_host):
            raise CudaFault(f"{name} mixes devices")

    def _check_capture(self, name, args, on_host):
        if name in HOST_READS:
            raise CudaFault(f"{name} reads back under capture")
        if on_host or name in ("tensor", "as_tensor"):
            raise CudaFault(f"{name} takes the host's data under capture")
        is_indexing = name in ("__getitem__", "__setitem__")
        if is_indexing and any(index.dtype == torch.bool for index in tensors_in(args[1])):
            raise CudaFault("a mask under capture")


def _giving(value):
    return lambda *_, **__: value


def install(monkeypatch):
    """Make torch.cuda describe the stand-in, which is returned."""
    stand_in, stream = StandIn(), SimpleNamespace(wait_stream=_giving(None))
    cuda = {
        "is_available": _giving(True),
        "device_count": _giving(1),
        "get_device_name": _giving("stand-in"),
        "get_device_capability": _giving((9, 0)),
        "get_arch_list": _giving(["sm_75", "sm_80", "sm_90", "compute_120"]),
        **dict.fromkeys(("set_device", "synchronize", "empty_cache", "_lazy_init"), _giving(None)),
        **dict.fromkeys(("Stream", "current_stream"), _giving(stream)),
        "stream": _giving(nullcontext()),
        "CUDAGraph": Tape,
        "graph": stand_in.capture,
        "is_current_stream_capturing": lambda: stand_in.is_capturing,
        # It shares the host's random numbers.
        "default_generators": [torch.default_generator],
        "get_rng_state": lambda _: torch.get_rng_state(),
        "set_rng_state": lambda state, _: torch.set_rng_state(state),
    }
    for name, value in cuda.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", _giving(None))
    autocast, grouped = torch.autocast, torch._C._group_tensors_by_device_and_dtype

    def autocast_on_host(_, *arguments, **options):
        return autocast("cpu", *arguments, **options)

    def grouped_as_they_say(lists, *rest):  # optimisers look their rate's device up in this
        groups = grouped(lists, *rest)
        return {(lists[0][0].device, dtype): group for (_, dtype), group in groups.items()}

    def of_host(ask):
        return lambda *_: ask("cpu")

    monkeypatch.setattr(torch, "autocast", autocast_on_host)
    for name in ("is_autocast_enabled", "get_autocast_dtype"):
        monkeypatch.setattr(torch, name, of_host(getattr(torch, name)))
    monkeypatch.setattr(torch._C, "_group_tensors_by_device_and_dtype", grouped_as_they_say)
    return stand_in
