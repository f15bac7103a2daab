"""Running an ONNX file in onnxruntime, on the provider that it really gets."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from torch import Tensor

from acatool.errors import UserError
from acatool.training.devices import parse_device

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
ON_GPU = (CUDA, "TensorrtExecutionProvider")
REMOTE = "AzureExecutionProvider"  # it calls a service, and computes nothing
FATAL_ONLY = 4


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


def _load_on(model: Path | bytes, provider: str, index: int) -> Any | None:
    """onnxruntime lists CUDA even without a driver, and then quietly runs on the CPU."""
    on_gpu = provider in ON_GPU
    if provider not in listed_providers().values() or (on_gpu and not torch.cuda.is_available()):
        return None
    try:
        session = _load(model, [(provider, {"device_id": index} if on_gpu else {}), CPU])
    except Exception:  # onnxruntime's errors have no base class of their own
        return None
    return session if provider in session.get_providers() else None


class ProviderError(UserError):
    pass


class Session:
    def __init__(self, model: Path | bytes, device: str = "cpu", provider: str = "") -> None:
        """The device chooses the provider, unless one is named."""
        if isinstance(model, Path) and not model.is_file():
            raise UserError(f"{model} does not exist. `acatool export` writes an ONNX file.")
        kind, self.index = parse_device(device)
        wanted = provider or (CPU if kind == "cpu" else CUDA)
        session = None if wanted == CPU else _load_on(model, wanted, self.index)
        if session is None and wanted != CPU and (provider or kind == "cuda"):
            needs = " It needs a GPU, its driver and onnxruntime-gpu." * (wanted in ON_GPU)
            raise ProviderError(
                f"{wanted} was asked for, but it does not load.{needs} "
                f"Use --{'provider' if provider else 'device'} cpu."
            )
        try:
            self.session = session or _load(model, [CPU])
        except Exception as error:
            name = model if isinstance(model, Path) else "the graph"
            raise UserError(f"onnxruntime cannot load {name}: {str(error)[:300]}") from error
        self.provider: str = self.session.get_providers()[0]
        self.inputs, self.outputs = self.session.get_inputs(), self.session.get_outputs()

    def __call__(self, pixels: Tensor) -> Tensor:
        feed = {self.inputs[0].name: pixels.contiguous().numpy()}
        return torch.from_numpy(self.session.run(None, feed)[0])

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
