"""When a hand-written fast path may run. Anywhere else torch must see its own operators."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules.module import _has_any_global_hook


def channels_last(x: Tensor) -> Tensor:
    """Return x in the channels-last memory format."""
    if torch._C._are_functorch_transforms_active():  # vmap knows no memory formats
        return x
    return x.contiguous(memory_format=torch.channels_last)


def is_eager(*tensors: Tensor | None) -> bool:
    """Return whether these are plain tensors, and nothing compiles, traces or transforms them."""
    if torch.compiler.is_compiling() or torch._C._is_tracing():
        return False
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return False
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
            return False
        if torch._C._functorch.is_legacy_batchedtensor(tensor):
            return False
    return True


def is_untouched(module: nn.Module) -> bool:
    """Return whether calling the module would run its class's `forward` and nothing else."""
    hooked = (
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or _has_any_global_hook()
    )
    return not hooked and "forward" not in module.__dict__


def is_watched() -> bool:
    """Return whether a mode, such as torch's FLOP counter, expects to see every operator."""
    return bool(torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack())


def needs_torch_backward(gradient: Tensor) -> bool:
    """Return whether this backward pass is itself differentiated or transformed."""
    return torch.is_grad_enabled() or not is_eager(gradient)


def gradients_by_rerun(
    forward: Callable[..., Tensor], tensors: Sequence[Any], wanted: Sequence[bool], gradient: Tensor
) -> list[Tensor | None]:
    """Return the wanted tensors' gradients, by running `forward` on them again under autograd."""
    twice, wanted = torch.is_grad_enabled(), wanted[: len(tensors)]
    with torch.enable_grad():
        # Aliases, or a scale that also made x would get x's gradient too.
        aliases: list[Any] = [None if each is None else each.view_as(each) for each in tensors]
        y = forward(*aliases)
    inputs = [alias for alias, wants in zip(aliases, wanted, strict=True) if wants]
    found = iter(torch.autograd.grad(y, inputs, gradient, create_graph=twice) if inputs else ())
    return [next(found) if wants else None for wants in wanted]
