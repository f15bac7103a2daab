"""When a hand-written fast path may run. Anywhere else torch must see its own operators."""

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules.module import _has_any_global_hook


def is_transformed() -> bool:
    """Whether one of torch.func's transforms, such as vmap, is at work."""
    return torch._C._are_functorch_transforms_active()


def channels_last(x: Tensor) -> Tensor:
    if is_transformed():  # vmap knows no memory formats
        return x
    return x.contiguous(memory_format=torch.channels_last)


def is_eager(*tensors: Tensor | None) -> bool:
    """Whether these are ordinary tensors in an ordinary run: not compiled, exported or traced,
    and under no transform of torch.func's, no vmap and no forward-mode differentiation."""
    if torch.compiler.is_compiling() or torch._C._is_tracing():
        return False
    if is_transformed() or forward_ad._current_level >= 0:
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
    """Whether calling it would run its class's `forward` and nothing else."""
    hooked = (
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or _has_any_global_hook()
    )
    return not hooked and "forward" not in module.__dict__


def is_watched() -> bool:
    """Whether a mode, such as torch's FLOP counter, expects to see every operator."""
    return bool(torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack())
