"""How unlike a model's own images another image is, by the distance between their features.

A net is often sure of a class for an image that is of none. Its early layers still see that the
colours and textures are foreign, so the features come from all depths.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path

import onnx
import torch
from torch import Tensor, nn

from acatool.deploy.graph import INPUT
from acatool.deploy.runtime import Session
from acatool.evaluation.scoring import in_torch
from acatool.nets.classifier import Classifier

LAYERS = 12  # that are read, evenly over the depth
REFERENCE_IMAGES = 2000

Features = Callable[[Tensor], Tensor]  # N×C×H×W pixels to N×D, on the CPU


def _spread(count: int) -> list[int]:
    return sorted({round(place * (count - 1) / (LAYERS - 1)) for place in range(LAYERS)})


def _pooled(maps: Iterable[Tensor]) -> Tensor:
    """Describe each channel by the root of its mean after a ReLU, and by its deviation."""
    pairs = ((each.relu().mean((2, 3)).sqrt(), each.std((2, 3), correction=0)) for each in maps)
    return torch.cat([part for pair in pairs for part in pair], 1).cpu()


def features_in_torch(net: Classifier, device: torch.device) -> Features:
    """Return a function that reads features after the batch norms of a net's first member."""
    norms = [each for each in net.modules() if isinstance(each, nn.BatchNorm2d)]
    members = in_torch(net, device)

    def features(pixels: Tensor) -> Tensor:
        maps: dict[nn.Module, Tensor] = {}

        def keep(norm: nn.Module, _: object, output: Tensor) -> None:
            maps.setdefault(norm, output.clone())

        with ExitStack() as hooks:
            for place in _spread(len(norms)):
                hooks.enter_context(norms[place].register_forward_hook(keep))
            members(pixels)
        return _pooled(maps.values())

    return features


def features_in_file(path: Path) -> Features:
    """Return a function that reads features after an ONNX file's convolutions."""
    proto = onnx.load(path)
    outputs = [node.output[0] for node in proto.graph.node if node.op_type == "Conv"]
    names = [outputs[place] for place in _spread(len(outputs))]
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session = Session(proto.SerializeToString()).session

    def features(pixels: Tensor) -> Tensor:
        maps = session.run(names, {INPUT: pixels.contiguous().numpy()})
        return _pooled(torch.from_numpy(each).float() for each in maps)

    return features


def novelty_against(reference: Tensor) -> Callable[[Tensor], Tensor]:
    """Return a function that gives the distance to the nearest reference, in deviations."""
    mean, deviation = reference.mean(0), reference.std(0, correction=0)
    deviation += 0.01 * deviation.mean() + 1e-12  # a padded or dead channel has none
    known = (reference - mean) / deviation

    def novelty(features: Tensor) -> Tensor:
        parts = ((features - mean) / deviation).split(REFERENCE_IMAGES)
        return torch.cat([torch.cdist(part, known).amin(1) for part in parts])

    return novelty
