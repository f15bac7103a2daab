"""Model files: a trained net's weights with all that it takes to rebuild it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import safetensors.torch
from torch import nn

from acatool.errors import UserError, within
from acatool.files import PathLike, write_atomically
from acatool.genotype.native import from_dict, to_dict
from acatool.genotype.sources import Source, open_source
from acatool.genotype.stored import pack, read_description
from acatool.nets.target import TargetNet
from acatool.plan.network import make_plan
from acatool.plan.shape import make_shape


@dataclass(frozen=True)
class Model:
    net: TargetNet
    classes: tuple[str, ...]
    crop_fraction: float = 1  # of an image file, the centre that the net is shown

    def description(self) -> dict[str, Any]:
        genotype, shape = self.net.plan.genotype, self.net.plan.shape
        network = {"genotype": to_dict(genotype), "shape": shape.to_dict()}
        return {**network, "classes": self.classes, "crop_fraction": self.crop_fraction}


class Described(Protocol):
    @property
    def net(self) -> nn.Module: ...

    def description(self) -> dict[str, Any]: ...


def save_model(model: Described, path: PathLike) -> Path:
    """The auxiliary head is left out: it only serves training."""
    tensors = {
        name: tensor.cpu().contiguous()
        for name, tensor in model.net.state_dict().items()
        if not name.startswith("auxiliary.")
    }
    return write_atomically(path, safetensors.torch.save(tensors, pack(model.description())))


def load_weights(net: nn.Module, path: Path) -> None:
    try:
        net.load_state_dict(safetensors.torch.load_file(path))
    except RuntimeError as error:
        raise UserError("its weights do not fit the network that it describes.") from error


def read_model(source: Source) -> Model:
    path = open_source(source).weights
    if path is None:
        raise UserError(
            f"{source} holds no trained weights. Name a training run or its model.safetensors; "
            "`acatool train` makes one."
        )
    with within(path):
        description = read_description(path)
        plan = make_plan(from_dict(description["genotype"]), make_shape(description["shape"]))
        load_weights(net := TargetNet(plan), path)
    return Model(net.eval(), tuple(description["classes"]), description["crop_fraction"])


def load_model(source: Source) -> TargetNet:
    """The trained network of a run folder or a model file, on the CPU, in evaluation mode."""
    return read_model(source).net
