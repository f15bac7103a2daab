"""Loss scaling, which keeps small gradients from vanishing in float16.

It is torch's GradScaler without its reads from the device, so that a CUDA graph can hold it.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

FIRST_SCALE, GROWTH, BACKOFF, GROWTH_INTERVAL = 2.0**12, 2.0, 0.5, 2000


class LossScale:
    """A factor on the loss. An overflow halves it, and 2,000 steps without one double it."""

    def __init__(self, device: torch.device) -> None:
        self.scale = torch.full((), FIRST_SCALE, device=device)
        self.good_steps = torch.zeros((), dtype=torch.int32, device=device)

    @torch.no_grad()
    def unscale(self, gradients: Sequence[Tensor]) -> None:
        """Divide the gradients by the scale in place. If any has overflowed, all become 0."""
        overflowed = torch.zeros_like(self.scale)
        torch._amp_foreach_non_finite_check_and_unscale_(
            list(gradients), overflowed, self.scale.reciprocal()
        )
        is_lost = overflowed > 0
        for gradient in gradients:
            gradient.masked_fill_(is_lost, 0)
        torch._amp_update_scale_(
            self.scale, self.good_steps, overflowed, GROWTH, BACKOFF, GROWTH_INTERVAL
        )

    def state_dict(self) -> dict[str, Tensor]:
        return {"scale": self.scale, "good_steps": self.good_steps}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for name, value in self.state_dict().items():
            value.copy_(state[name])
