"""Running an ONNX file in onnxruntime, on the provider that it really gets."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from torch import Tensor

from acatool.console import warn
from acatool.devices import parse_device
from acatool.errors import NO_MEMORY, UserError

CPU, CUDA, TENSORRT = "CPUExecutionProvider", "CUDAExecutionProvider", "TensorrtExecutionProvider"
ON_GPU = (CUDA, TENSORRT)
REMOTE = "AzureExecutionProvider"  # it calls a service, and computes nothing
FATAL_ONLY = 4
MAX_MESSAGE = 300  # characters of onnxruntime's


def is_onnx(source: object) -> bool:
    return isinstance(source, str | Path) and Path(source).suffix.lower() == ".onnx"


def listed_providers() -> dict[str, str]:
    """Those that this build of onnxruntime lists, by their short names."""
    listed = (name for name in onnxruntime.get_available_providers() if name != REMOTE)
    return {name.removesuffix("ExecutionProvider").lower(): name for name in listed}


def _load(model: Path | bytes, providers: list[Any]) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = FATAL_ONLY
    # onnxruntime would count the host's cores, even in a container that may use only some.
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(model, options, providers, enable_fallback=False)


class ProviderError(UserError):
    pass


def _providers(provider: str, index: int) -> list[Any]:
    """Each takes the nodes that those before it cannot."""
    cuda = (CUDA, {"device_id": index, "use_tf32": 0})  # TF32 has only 10 of float32's 23 bits
    if provider == TENSORRT:
        return [(TENSORRT, {"device_id": index}), cuda, CPU]
    return [cuda if provider == CUDA else provider, CPU]


def _why_not_loaded(provider: str) -> str:
    theirs, ours = getattr(onnxruntime, "cuda_version", ""), torch.version.cuda or ""
    if provider in ON_GPU and theirs and theirs.split(".")[0] != ours.split(".")[0]:
        return (
            f"onnxruntime-gpu is built for CUDA {theirs}, and torch brings CUDA {ours}. "
            "Install builds that match"
        )
    return "onnxruntime's own message is above"


def _load_on(model: Path | bytes, provider: str, index: int) -> Any:
    """onnxruntime lists CUDA even without a driver, and then quietly runs on the CPU."""
    if provider not in listed_providers().values():
        cause = "this build of onnxruntime lacks it"
        cause += "; install onnxruntime-gpu" if provider in ON_GPU else ""
    elif provider in ON_GPU and not torch.cuda.is_available():
        cause = "it needs a GPU and its driver"
    else:
        try:
            session = _load(model, _providers(provider, index))
        except Exception as error:  # onnxruntime's errors have no base class of their own
            cause = " ".join(str(error).split())[-MAX_MESSAGE:].rstrip(".")
        else:
            if provider in session.get_providers():
                return session
            cause = _why_not_loaded(provider)
    raise ProviderError(f"{provider} does not load: {cause}.")


def _load_on_cpu(model: Path | bytes) -> Any:
    try:
        return _load(model, [CPU])
    except Exception as error:
        if NO_MEMORY.search(repr(error)):
            raise
        name = model if isinstance(model, Path) else "the graph"
        raise UserError(f"onnxruntime cannot load {name}: {str(error)[:MAX_MESSAGE]}") from error


def _is_int8(model: Path | bytes) -> bool:
    return b"DequantizeLinear" in (model.read_bytes() if isinstance(model, Path) else model)


def _load_on_gpu_if_possible(model: Path | bytes, index: int) -> Any:
    if _is_int8(model):  # the CPU alone has kernels for its unsigned activations
        return _load_on_cpu(model)
    try:
        return _load_on(model, CUDA, index)
    except ProviderError as error:
        session = _load_on_cpu(model)  # first, since the fault may be the file's
        if torch.cuda.is_available():
            warn(f"onnxruntime runs on the CPU, because {error}")
        return session


def usable_device(model: Path, device: str) -> str:
    """The device, or with a warning the CPU if onnxruntime cannot use it."""
    kind, index = parse_device(device)
    on_gpu = kind != "cpu" and CUDA in _load_on_gpu_if_possible(model, index).get_providers()
    return f"cuda:{index}" if on_gpu else "cpu"


class Session:
    def __init__(self, model: Path | bytes, device: str = "cpu", provider: str = "") -> None:
        """The device chooses the provider, unless one is named."""
        if isinstance(model, Path) and not model.is_file():
            raise UserError(f"{model} does not exist. `acatool export` writes an ONNX file.")
        kind, self.index = parse_device(device)
        wanted = provider or (CPU if kind == "cpu" else CUDA)
        if wanted == CPU:
            self.session = _load_on_cpu(model)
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
        """N×1×K logits: a file is an ensemble of one."""
        return self(pixels)[:, None]

    def bound(self, pixels: Tensor) -> Callable[[], None]:
        """One finished run. Input and output stay on the provider's device, so no copy is timed."""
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
