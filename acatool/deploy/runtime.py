"""Running an ONNX file in onnxruntime, on the provider that it really gets, and timing runs."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from torch import Tensor

from acatool.config.budget import MAX_THREADS
from acatool.console import warn
from acatool.devices import parse_device
from acatool.errors import NO_MEMORY, UserError, require_whole

CPU, CUDA, TENSORRT = "CPUExecutionProvider", "CUDAExecutionProvider", "TensorrtExecutionProvider"
ON_GPU = (CUDA, TENSORRT)
REMOTE = "AzureExecutionProvider"  # it calls a service, and computes nothing
FATAL_ONLY = 4
MAX_MESSAGE = 300  # characters of onnxruntime's
WARM_UP_SHARE, LEAST_WARM_UPS, LEAST_RUNS = 0.2, 2, 5

Run = Callable[[], None]  # computes one batch, and returns only when that is done


def is_onnx(source: object) -> bool:
    """Tell whether the source is a path that ends in `.onnx`."""
    return isinstance(source, str | Path) and Path(source).suffix.lower() == ".onnx"


def listed_providers() -> dict[str, str]:
    """Return the providers that this build of onnxruntime lists, by their short names."""
    listed = (name for name in onnxruntime.get_available_providers() if name != REMOTE)
    return {name.removesuffix("ExecutionProvider").lower(): name for name in listed}


def _load(model: Path | bytes, providers: list[Any], profile: Path | None = None) -> Any:
    options = onnxruntime.SessionOptions()
    if profile:
        options.enable_profiling, options.profile_file_prefix = True, str(profile)
    options.log_severity_level = FATAL_ONLY
    # onnxruntime would count the host's cores, even in a container that may use only some.
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(model, options, providers, enable_fallback=False)


class ProviderError(UserError):
    """An execution provider that does not load."""


def _providers(provider: str, index: int) -> list[Any]:
    """Return the provider and its fallbacks, which take the nodes that it cannot."""
    cuda = (CUDA, {"device_id": index, "use_tf32": 0})  # TF32 has only 10 of float32's 23 bits
    if provider == TENSORRT:
        return [(TENSORRT, {"device_id": index}), cuda, CPU]
    return [cuda if provider == CUDA else provider, CPU]


def _load_on(model: Path | bytes, provider: str, index: int) -> Any:
    """Load on the provider or refuse. Left alone, onnxruntime quietly runs on the CPU."""
    refusal = f"{provider} does not load"
    if provider not in listed_providers().values():
        raise ProviderError(f"{refusal}: it is not in this build. Install onnxruntime-gpu.")
    if provider in ON_GPU and not torch.cuda.is_available():
        raise ProviderError(f"{refusal}: it needs a GPU and its driver.")
    try:
        session = _load(model, _providers(provider, index))
    except Exception as error:  # onnxruntime's errors have no base class of their own
        cause = " ".join(str(error).split())[-MAX_MESSAGE:].rstrip(".")
        raise ProviderError(f"{refusal}: {cause}.") from error
    if provider in session.get_providers():
        return session
    theirs, ours = getattr(onnxruntime, "cuda_version", ""), torch.version.cuda or ""
    if provider in ON_GPU and theirs and theirs.split(".")[0] != ours.split(".")[0]:
        raise ProviderError(
            f"{refusal}: onnxruntime-gpu is built for CUDA {theirs}, and torch brings CUDA {ours}. "
            "Install builds that match."
        )
    raise ProviderError(f"{refusal}: onnxruntime's own message is above.")


def load_on_cpu(model: Path | bytes, profile: Path | None = None) -> Any:
    """Return onnxruntime's own session. It writes any profile into a file of that prefix."""
    try:
        return _load(model, [CPU], profile)
    except Exception as error:
        if NO_MEMORY.search(repr(error)):
            raise
        name = model if isinstance(model, Path) else "the graph"
        raise UserError(f"onnxruntime cannot load {name}: {str(error)[:MAX_MESSAGE]}") from error


def _is_int8(model: Path | bytes) -> bool:
    return b"DequantizeLinear" in (model.read_bytes() if isinstance(model, Path) else model)


def _load_on_gpu_if_possible(model: Path | bytes, index: int) -> Any:
    if _is_int8(model):  # the CPU alone has kernels for its unsigned activations
        return load_on_cpu(model)
    try:
        return _load_on(model, CUDA, index)
    except ProviderError as error:
        session = load_on_cpu(model)  # first, since the fault may be the file's
        if torch.cuda.is_available():
            warn(f"onnxruntime runs on the CPU, because {error}")
        return session


def usable_device(model: Path, device: str) -> str:
    """Return the device, or with a warning the CPU if onnxruntime cannot use it."""
    kind, index = parse_device(device)
    on_gpu = kind != "cpu" and CUDA in _load_on_gpu_if_possible(model, index).get_providers()
    return f"cuda:{index}" if on_gpu else "cpu"


class Session:
    """An ONNX file loaded on the named provider, or else on the one that suits the device."""

    def __init__(self, model: Path | bytes, device: str = "cpu", provider: str = "") -> None:
        if isinstance(model, Path) and not model.is_file():
            raise UserError(f"{model} does not exist. `acatool export` writes an ONNX file.")
        kind, self.index = parse_device(device)
        wanted = provider or (CPU if kind == "cpu" else CUDA)
        if wanted == CPU:
            self.session = load_on_cpu(model)
        elif kind == "auto" and not provider:
            self.session = _load_on_gpu_if_possible(model, self.index)
        else:
            try:
                self.session = _load_on(model, wanted, self.index)
            except ProviderError as error:
                flag = "--provider" if provider else "--device"
                raise ProviderError(f"{error} Use {flag} cpu.") from error
        self.provider: str = self.session.get_providers()[0]
        if self.provider in ON_GPU and isinstance(model, Path) and _is_int8(model):
            warn(f"{model} is quantised for the CPU. {self.provider} only simulates its int8.")
        self.inputs, self.outputs = self.session.get_inputs(), self.session.get_outputs()

    def __call__(self, pixels: Tensor) -> Tensor:
        feed = {self.inputs[0].name: pixels.contiguous().numpy()}
        return torch.from_numpy(self.session.run(None, feed)[0])

    def members(self, pixels: Tensor) -> Tensor:
        """Return N×1×K logits, since a file is an ensemble of one."""
        return self(pixels)[:, None]

    def bound(self, pixels: Tensor) -> Run:
        """Return a run whose input and output stay on the device, so that no copy is timed."""
        place = ("cuda", self.index) if self.provider in ON_GPU else ("cpu", 0)
        value = onnxruntime.OrtValue.ortvalue_from_numpy(pixels.numpy(), *place)
        binding = self.session.io_binding()
        for output in self.outputs:
            binding.bind_output(output.name, *place)
        binding.bind_ortvalue_input(self.inputs[0].name, value)

        def run(_kept_alive: object = value) -> None:
            self.session.run_with_iobinding(binding)
            binding.synchronize_outputs()

        return run


@contextmanager
def using_threads(count: int | None) -> Iterator[None]:
    """Set the CPU threads of torch, and of the sessions that are opened in the block."""
    before = torch.get_num_threads()
    if count is not None:
        require_whole("--threads", count, 1, MAX_THREADS)
        torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def random_pixels(batch_size: int, size: Sequence[int]) -> Tensor:
    """Return a batch of noise images, the same at each call."""
    return torch.rand(batch_size, *size, generator=torch.Generator().manual_seed(0))


def time_runs(run: Run, seconds: float, least: int) -> list[float]:
    """Repeat a run for `seconds` and at least `least` times, and return each one's milliseconds."""
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < least or time.perf_counter() < end:
        started = time.perf_counter()
        run()
        times.append(1000 * (time.perf_counter() - started))
    return times


def time_warm_runs(run: Run, seconds: float) -> list[float]:
    """Warm a run up, and then return the milliseconds of each repeat within `seconds`."""
    time_runs(run, WARM_UP_SHARE * seconds, LEAST_WARM_UPS)
    return time_runs(run, seconds, LEAST_RUNS)
