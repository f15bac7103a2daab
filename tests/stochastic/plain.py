"""The stochastic net's plain twin: one sum for each example and node, in the paper's order."""

import torch
import torch.nn.functional as F

from acatool.config.presets import nsa_recipes
from acatool.nets.nsa.network import Family, StochasticNet
from acatool.plan.layers import Size
from acatool.plan.shape import Shape


def build(variant, *, channels=4, nodes=4, size=(3, 7, 10), auxiliary=False, **changes):
    recipe = vars(nsa_recipes(variant, "cifar", few_labels=False)["paper"]) | changes
    family = Family(**{name: recipe[name] for name in Family.__dataclass_fields__})
    shape = Shape(layout="cifar", channels=channels, cells=nodes, classes=10, input=Size(*size))
    return StochasticNet(shape, family, auxiliary=auxiliary)


def scrambled(net):
    """In float64, with every architecture's own parameters made different."""
    with torch.no_grad():
        for parameter in net.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    return net.double()


def _normalised(unit, x, index):
    x = unit.norm(x)
    if unit.norm.affine:
        return x
    return x * unit.scale[index][:, :, None, None] + unit.shift[index][:, :, None, None]


def _sum(stage, tensors, links, index):
    row, sums = len(tensors) - 1, []
    for example, architecture in enumerate(index.tolist()):
        terms = []
        for source, tensor in enumerate(tensors):
            if links[architecture, row, source]:
                term = tensor[example]
                if stage.gates is not None:
                    gates = stage.gates[architecture].view(links.shape[1:])
                    term = term * gates[row, source].sigmoid()
                terms.append(term)
        sums.append(sum(terms) / len(terms))
    return torch.stack(sums)


def plain_logits(net, images, index):
    x = net.normalised(images)
    for number, stage in enumerate(net.stages):
        x = stage.entry.conv(F.relu(x) if number else x)
        x = F.avg_pool2d(x, 2, ceil_mode=True) if number else x
        tensors, links = [_normalised(stage.entry, x, index)], net.links[:, number]
        for node in stage.nodes:
            x = F.relu(_sum(stage, tensors, links, index))
            tensors.append(_normalised(node, node.conv(x), index))
        x = _sum(stage, tensors, links, index)
    return net.classifier(F.relu(x).mean((2, 3)))
