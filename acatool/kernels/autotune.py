"""The GPU kernel earns its place: for each shape it must equal torch's operators, and beat them."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from acatool.console import say, warn
from acatool.kernels import fused, gpu, stock
from acatool.kernels.geometry import Geometry
from acatool.kernels.precision import full_precision

# Of a tensor's norm, against float32. Right results lie well below these, wrong ones far above.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}
TIMED_RUNS, HEAD_START_CYCLES = 3, 20_000_000

_verdicts: dict[object, bool] = {}


def _operator(*arguments: Any) -> Tensor:
    return fused.relu_conv_bn(*arguments)[0]


def _both_ways(
    forward: Callable[..., Tensor],
    tensors: Sequence[Tensor | None],
    geometry: Geometry,
    eps: float,
    pull: Tensor,
) -> list[Tensor]:
    """The output, and then all gradients."""
    *inputs, keep = tensors
    leaves = [None if each is None else each.detach().requires_grad_() for each in inputs]
    y = forward(*leaves, keep, geometry, eps)
    learnt = [leaf for leaf in leaves if leaf is not None]
    return [y.detach(), *torch.autograd.grad(y, learnt, pull.to(y.dtype))]


def milliseconds(work: Callable[[], object]) -> float:
    """The GPU's own time, which is all that counts in a graph."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    work()
    torch.cuda._sleep(HEAD_START_CYCLES)  # meanwhile the host queues everything
    start.record()
    for _ in range(TIMED_RUNS):
        work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end))


@cache
def _note_slowness() -> None:
    say("The Triton kernel is slower than torch's operators for some layers, which keep torch's.")


def _is_right_and_faster(tensors: Sequence[Any], geometry: Geometry, eps: float) -> bool:
    x, _, pointwise, *_ = tensors
    generator = torch.Generator(x.device).manual_seed(0)  # the run's own draws stay as they are
    noise = torch.randn(geometry.output_size(x, pointwise), generator=generator, device=x.device)
    pull = noise.to(x.dtype, memory_format=torch.channels_last)
    ours = partial(_both_ways, _operator, tensors, geometry, eps, pull)
    theirs = partial(_both_ways, stock.forward, tensors, geometry, eps, pull)
    in_float32 = [None if each is None else each.float() for each in tensors]
    with full_precision():
        expected = _both_ways(stock.forward, in_float32, geometry, eps, pull)
    for found, right in zip(ours(), expected, strict=True):
        if not (found.float() - right).norm() <= TOLERANCES[x.dtype] * right.norm():
            raise ArithmeticError("its result differs from theirs")
    if milliseconds(ours) > milliseconds(theirs):
        _note_slowness()
        return False
    return True


def passes(tensors: Sequence[Any], geometry: Geometry, eps: float) -> bool:
    """For the operator's arguments. The first of each shape is tried, and the verdict is kept."""
    x, depthwise, pointwise, *_ = tensors
    shapes = tuple(None if each is None else (each.shape, each.stride()) for each in tensors)
    key = (x.device, x.dtype, shapes, geometry)
    if key in _verdicts:
        return _verdicts[key]
    if not gpu.can_hold(x, depthwise, pointwise, geometry):
        return False
    if x.is_cuda and torch.cuda.is_current_stream_capturing():  # a trial reads its results back
        return False
    try:
        with torch.enable_grad(), torch.autocast(x.device.type, enabled=False):
            _verdicts[key] = _is_right_and_faster(tensors, geometry, eps)
    except Exception as error:  # Triton's compiler raises all kinds
        cause = str(error).strip().rpartition("\n")[2] or type(error).__name__
        warn(
            f"the Triton kernel leaves a layer with a {list(x.shape)} input to torch's operators: "
            f"{cause}"
        )
        _verdicts[key] = False
    return _verdicts[key]
