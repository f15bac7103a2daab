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
    onto: Tensor | None,
    keep: Tensor | None,
    geometry: Geometry,
    eps: float,
) -> Tensor:
    x = x.relu()
    if geometry.copies > 1:
        x = torch.cat([x] * geometry.copies, 1)
    if depthwise is None:
        x = x[..., :: geometry.stride, :: geometry.stride]
    else:
        side, dilation = depthwise.shape[-1], geometry.dilation
        if side % 2 == 0:  # such a window reaches further to the right and down
            x = F.pad(x, (0, dilation, 0, dilation))
        padding = dilation * ((side - 1) // 2)
        x = F.conv2d(x, depthwise.to(x.dtype), None, geometry.stride, padding, dilation, x.shape[1])
    x = F.conv2d(x, pointwise.to(x.dtype), groups=geometry.groups)
    y = F.batch_norm(x, None, None, scale, shift, training=True, eps=eps)
    if keep is not None:
        y = y * keep
    return y if onto is None else onto + y
