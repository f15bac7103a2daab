"""Export to ONNX. A file is written only once onnxruntime agrees with torch on it."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

import onnx
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from acatool.console import warn
from acatool.deploy.classifiers import Members, open_stochastic
from acatool.deploy.emit import to_onnx
from acatool.deploy.emit_stochastic import ensemble_to_onnx
from acatool.deploy.runtime import Session, is_onnx
from acatool.deploy.weights import Weights, any_model
from acatool.errors import UserError, choose, require_seed, require_whole
from acatool.files import PathLike, write_atomically
from acatool.genotype.sources import Source
from acatool.nets.layers import Filler
from acatool.plan.layers import Cost, Size
from acatool.plan.shape import ShapeOptions
from acatool.stochastic.ensemble import Architecture, Ensemble
from acatool.stochastic.models import StochasticModel
from acatool.training.models import Model

TOLERANCES = {"fp32": 1e-3, "fp16": 5e-2}  # of the largest logit, or of 1 if that is more
CHECKED_BATCH_SIZES, MAX_EXPORTED_PASSES = (1, 3), 500


@dataclass(frozen=True)
class Exported:
    path: Path
    trained: bool
    precision: str
    file_bytes: int
    parameters: int
    macs: int
    max_error: float  # the largest difference of a logit between onnxruntime and torch


@torch.no_grad()
def _checked_error(net: nn.Module, size: Size, proto: onnx.ModelProto, precision: str) -> float:
    onnx.checker.check_model(proto)
    session, errors = Session(proto.SerializeToString()), []
    generator = torch.Generator().manual_seed(0)
    for batch_size in CHECKED_BATCH_SIZES:
        pixels = torch.rand(batch_size, *size, generator=generator)
        expected = net(pixels)
        errors.append(float((session(pixels) - expected).abs().max()))
        if not errors[-1] <= TOLERANCES[precision] * max(float(expected.abs().max()), 1):
            raise UserError(
                f"onnxruntime's logits differ from torch's by {errors[-1]:.3g}, so nothing was "
                f"written. Check that the weights are finite in {precision}."
            )
    return max(errors)


def _fillers(model: Model) -> list[Filler]:
    return [module for module in model.net.modules() if isinstance(module, Filler)]


def _genotype_file(model: Model, precision: str, padded: bool) -> tuple[onnx.ModelProto, float]:
    proto = checked = to_onnx(model, precision, padded=padded)
    if any(filler.noisy for filler in _fillers(model)):  # no two runs agree, so compare without
        model = deepcopy(model)
        for filler in _fillers(model):
            filler.noisy = False
        checked = to_onnx(model, precision, padded=padded)
    return proto, _checked_error(model.net, model.net.plan.shape.input, checked, precision)


def _ensemble_file(
    model: StochasticModel, ensemble: Ensemble, precision: str
) -> tuple[onnx.ModelProto, float, Cost]:
    net = model.net
    if ensemble.drops:
        warn("a file cannot hold dropout's random passes, so it holds the net with dropout off.")
        ensemble = Ensemble(net, ensemble.choices[: len(net.links)]).eval()
    require_whole("--passes, for a file,", len(ensemble.choices), 1, MAX_EXPORTED_PASSES)
    proto = ensemble_to_onnx(model, ensemble, precision)
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        net(torch.zeros(1, *net.shape.input), ensemble.choices[0])
    operations = counter.get_flop_counts()["Global"]
    macs = sum(count for op, count in operations.items() if op != torch.ops.aten.bmm) // 2
    cost = Cost(sum(p.numel() for p in net.parameters()), macs * len(ensemble.choices))
    return proto, _checked_error(ensemble, net.shape.input, proto, precision), cost


def export(
    genotype: Source,
    out: PathLike = "model.onnx",
    *,
    weights: PathLike | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    seed: int = 0,
    precision: str = "fp32",
    padded: bool = True,
    architecture: Architecture | None = None,
    passes: int | None = None,
    **shape: Unpack[ShapeOptions],
) -> Exported:
    """Write a network as ONNX. A training run brings its weights; else they are random.

    Zero channels pad the net to the widths that run fastest, unless `padded` is off. An NSA run
    gives its ensemble, or one `architecture`.
    """
    if not is_onnx(Path(out)):
        raise UserError(f"cannot export into {out}. End its name in .onnx.")
    require_seed(seed)
    choose("precision", precision := precision.lower(), TOLERANCES)
    given, trained = Weights(weights, mean, std), True
    if stochastic := open_stochastic(genotype, Members(architecture, passes), given, shape):
        proto, error, cost = _ensemble_file(*stochastic, precision)
    else:
        model, trained = any_model(genotype, given, shape, seed)
        if not trained:
            warn(f"no weights were given, so these are random (seed {seed}): good for timing only.")
        (proto, error), cost = _genotype_file(model, precision, padded), model.net.plan.cost
    path = write_atomically(out, content := proto.SerializeToString())
    return Exported(path, trained, precision, len(content), cost.parameters, cost.macs, error)
