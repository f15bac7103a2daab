"""Muon (Keller Jordan): momentum, with each update's singular values pushed towards 1."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

ITERATIONS = 3
NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)  # a polynomial that lifts small singular values quickly


def orthogonalised(matrices: Tensor) -> Tensor:
    """Each of N × rows × columns, roughly."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x: Tensor = matrices.mT if is_tall else matrices  # so that the Gram matrix is the smaller one
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)
    linear, cubic, quintic = NEWTON_SCHULZ
    identity = torch.eye(x.shape[1], dtype=x.dtype, device=x.device)
    # Each iteration multiplies x by a polynomial of its Gram matrix. So all of them can work on
    # that small matrix, and x is multiplied once.
    gram, product = x @ x.mT, identity
    for left in reversed(range(ITERATIONS)):
        factor = linear * identity + cubic * gram + quintic * gram @ gram
        product = factor @ product
        if left:
            gram = factor @ gram @ factor
    x = product @ x
    return x.mT if is_tall else x


def matrix_convolutions(net: nn.Module) -> list[nn.Conv2d]:
    """Those that mix channels, apart from the first, which reads the image."""
    convs = [module for module in net.modules() if isinstance(module, nn.Conv2d)]
    learning = (conv for conv in convs[1:] if conv.weight.requires_grad and conv.weight.is_leaf)
    return [conv for conv in learning if conv.weight.shape[1] > 1]


class Muon:
    """A group of a convolution is one matrix, so a super-net's stacked edges stay apart."""

    def __init__(self, convs: Sequence[nn.Conv2d], momentum: float, decay: float) -> None:
        self.momentum, self.decay = momentum, decay
        self.weights = [conv.weight for conv in convs]
        self.momenta = [torch.zeros_like(weight) for weight in self.weights]
        # Matrices of one shape go through the iteration together.
        self.by_shape: dict[tuple[int, int], list[int]] = defaultdict(list)
        for place, conv in enumerate(convs):
            self.by_shape[conv.out_channels // conv.groups, conv.weight[0].numel()].append(place)

    @torch.no_grad()
    def step(self, rate: Tensor) -> None:
        for shape, places in self.by_shape.items():
            learning = [place for place in places if self.weights[place].grad is not None]
            if learning:  # a node that reaches no output has no gradient
                self._step_alike(shape, learning, rate)

    def _step_alike(self, shape: tuple[int, int], places: list[int], rate: Tensor) -> None:
        weights: list[Tensor] = [self.weights[place] for place in places]
        momenta = [self.momenta[place] for place in places]
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        torch._foreach_mul_(momenta, self.momentum)
        torch._foreach_add_(momenta, gradients)
        nesterov = torch._foreach_add(gradients, momenta, alpha=self.momentum)
        matrices = [each.reshape(-1, *shape) for each in nesterov]
        steps = (rate * orthogonalised(torch.cat(matrices))).split([len(m) for m in matrices])
        pairs = zip(steps, weights, strict=True)
        torch._foreach_mul_(weights, 1 - self.decay * rate)
        torch._foreach_sub_(weights, [step.reshape(weight.shape) for step, weight in pairs])

    def state_dict(self) -> dict[int, dict[str, Tensor]]:
        return {place: {"momentum_buffer": each} for place, each in enumerate(self.momenta)}

    def load_state_dict(self, state: dict[int, dict[str, Tensor]]) -> None:
        for place, momentum in enumerate(self.momenta):
            momentum.copy_(state[place]["momentum_buffer"])
