"""What the operator computes, in torch's own operators. Every back end must equal this."""

import torch
import torch.nn.functional as F
from torch import Tensor

from acatool.kernels.geometry import Geometry


def forward(
    x: Tensor,
    depthwise: Tensor | None,
    pointwise: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    geometry: Geometry,
    eps: float,
) -> Tensor:
    x = torch.cat([x.relu()] * geometry.copies, 1)
    if depthwise is None:
        x = x[..., :: geometry.stride, :: geometry.stride]
    else:
        side = depthwise.shape[-1]
        before = geometry.dilation * ((side - 1) // 2)
        after = geometry.dilation * (side - 1) - before  # more than before, if the side is even
        x = F.pad(x, (before, after, before, after))
        x = F.conv2d(
            x, depthwise, stride=geometry.stride, dilation=geometry.dilation, groups=x.shape[1]
        )
    x = F.conv2d(x, pointwise, groups=geometry.groups)
    return F.batch_norm(x, None, None, scale, shift, training=True, eps=eps)
