"""Export to ONNX or for PyTorch. A file is written only once it gives the net's own logits."""

from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

import onnx
import torch
from onnx import TensorProto
from onnx.helper import make_tensor_value_info
from torch import nn

from acatool.config.budget import PRECISIONS
from acatool.console import warn
from acatool.deploy.emit_backbone import emit_backbone
from acatool.deploy.emit_cells import emit_cells
from acatool.deploy.emit_stochastic import emit_ensemble
from acatool.deploy.graph import INPUT, OUTPUT, Graph
from acatool.deploy.photos import RESIZE_FILTER, for_photos, require_photos
from acatool.deploy.quantise import INT8, Quantisation, quantised
from acatool.deploy.runtime import Session, is_onnx
from acatool.deploy.torch_files import write_program, write_source
from acatool.errors import UserError, require_seed, unknown
from acatool.files import PathLike, write_atomically
from acatool.genotype.sources import Source, require_replaceable
from acatool.genotype.stored import FINGERPRINT, read_description
from acatool.nets.backbone.net import BackboneArchitecture
from acatool.nets.cells.layers import Filler
from acatool.nets.cells.target import CellArchitecture
from acatool.nets.nsa.ensemble import StochasticArchitecture
from acatool.plan.shape import COMPACT, ShapeOptions
from acatool.store.files import CLASSIFIER_FILE, ONNX_FILE
from acatool.store.model import Model, describe, find_model_file, fingerprint, note_origin
from acatool.store.opening import ModelAndDataOptions, ModelOptions, model_and_data, open_model

RANDOM_WEIGHTS = "no weights were given, so these are random (seed {}): good for timing only."
TOLERANCES = {"fp32": 1e-3, "fp16": 5e-2}  # of the largest logit, or of 1 if that is more
CHECKED_BATCH_SIZES = (1, 3)
TORCH_WRITERS = {".py": write_source, ".pt2": write_program}

# By an architecture's kind. Each adds a net's nodes to a graph, and returns the name of the logits.
EMITTERS: dict[str, Callable[[Any, Graph], str]] = {
    CellArchitecture.kind: emit_cells,
    StochasticArchitecture.kind: emit_ensemble,
    BackboneArchitecture.kind: emit_backbone,
}


@dataclass(frozen=True)
class Exported:
    """The file that `export` wrote, and what it costs."""

    path: Path
    trained: bool
    precision: str
    file_bytes: int
    parameters: int
    macs: int
    max_error: float  # the largest difference of a logit between the file and the net
    quantisation: Quantisation | None  # of an int8 file
    missed_limits: list[str]  # such as int8's loss of accuracy. The file is written all the same.


@torch.no_grad()
def to_onnx_with_graph(
    model: Model, precision: str = "fp32", *, padded: bool | None = None
) -> tuple[onnx.ModelProto, Graph]:
    """Return what `to_onnx` does, and the graph that it was made from."""
    architecture = model.net.architecture
    graph = Graph(precision, padded=padded)
    logits = EMITTERS[architecture.kind](model.net, graph)
    given = make_tensor_value_info(INPUT, TensorProto.FLOAT, ["batch", *architecture.input])
    result = make_tensor_value_info(OUTPUT, TensorProto.FLOAT, ["batch", architecture.classes])
    entries = describe(replace(model, card=model.card.for_deployment()))
    return graph.finish(logits, given, result, entries | {"resize_filter": RESIZE_FILTER}), graph


def to_onnx(
    model: Model, precision: str = "fp32", *, padded: bool | None = None
) -> onnx.ModelProto:
    """Return a model's ONNX graph with its description, without checking it."""
    proto, _ = to_onnx_with_graph(model, precision, padded=padded)
    return proto


def _noise_layers(model: Model) -> list[Filler]:
    return [each for each in model.net.modules() if isinstance(each, Filler) and each.noisy]


@torch.no_grad()
def _checked(model: Model, precision: str, padded: bool | None) -> tuple[onnx.ModelProto, float]:
    """Return a graph and its largest difference from torch's logits. A large one is refused."""
    proto = checked = to_onnx(model, precision, padded=padded)
    if _noise_layers(model):  # no two runs agree, so compare without
        model = deepcopy(model)
        for layer in _noise_layers(model):
            layer.noisy = False
        checked = to_onnx(model, precision, padded=padded)
    onnx.checker.check_model(checked)
    session, errors = Session(checked.SerializeToString()), []
    generator = torch.Generator().manual_seed(0)
    for batch_size in CHECKED_BATCH_SIZES:
        pixels = torch.rand(batch_size, *model.net.architecture.input, generator=generator)
        expected = model.net(pixels)
        errors.append(float((session(pixels) - expected).abs().max()))
        if not errors[-1] <= TOLERANCES[precision] * max(float(expected.abs().max()), 1):
            raise UserError(
                f"onnxruntime's logits differ from torch's by {errors[-1]:.3g}, so nothing was "
                f"written. Check that the weights are finite in {precision}."
            )
    return proto, max(errors)


def _usual_padding(model: Model, shape: ShapeOptions) -> bool | None:
    """Keep a DARTS net at exactly the width that is named, as `fit` counts it."""
    architecture = model.net.architecture
    if isinstance(architecture, CellArchitecture) and architecture.plan.shape.layout != COMPACT:
        return False if shape.get("channels") else None
    return None


def export_content(source: Source, shape: ShapeOptions) -> bytes:
    """Return the file that `export` writes by default, unchecked."""
    model = open_model(source, ModelOptions(shape=shape), random_seed=0)
    model = replace(model, net=model.net.exportable())
    return bytes(to_onnx(model, padded=_usual_padding(model, shape)).SerializeToString())


def _is_its_runs_older_file(out: Path, model: Model) -> bool:
    """Tell whether this is the model's own run's file, from before files had fingerprints."""
    with suppress(UserError, OSError):
        own = find_model_file(out.parent)
        if out.name == ONNX_FILE and own and model.file and own.samefile(model.file):
            return FINGERPRINT not in read_description(out)
    return False


def _exported(
    model: Model, path: Path, precision: str, error: float, quantisation: Quantisation | None = None
) -> Exported:
    cost = model.net.cost()
    return Exported(
        path=path,
        trained=model.trained,
        precision=precision,
        file_bytes=path.stat().st_size,
        parameters=cost.parameters,
        macs=cost.macs,
        max_error=error,
        quantisation=quantisation,
        missed_limits=quantisation.missed_limits() if quantisation else [],
    )


def export(
    genotype: Source | nn.Module,
    out: PathLike | None = None,
    *,
    seed: int = 0,
    precision: str = "fp32",
    padded: bool | None = None,
    all_layers: bool = False,
    with_preprocessing: bool = False,
    overwrite: bool = False,
    **options: Unpack[ModelAndDataOptions],
) -> Exported:
    """Write a network as `.onnx`, as PyTorch source (`.py`), or as torch.export's `.pt2`.

    A training run or a net brings its weights; else they are random. The rest is for ONNX.
    If `padded`, zero channels bring the net to the widths that run fastest. An NSA run gives its
    ensemble, or one `architecture`. `int8` is calibrated on `data`, by default on the run's
    training images. Only the layers that gain speed compute in it, unless `all_layers` is on.
    With `with_preprocessing`, the file takes a photo of any size and gives probabilities.
    """
    out = Path(out or (CLASSIFIER_FILE if with_preprocessing else ONNX_FILE))
    write_for_torch = TORCH_WRITERS.get(out.suffix.lower())
    if not (is_onnx(out) or write_for_torch):
        raise UserError(f"cannot export into {out}. End its name in .onnx, .py or .pt2.")
    require_seed(seed)
    precision = precision.lower()
    if precision not in PRECISIONS:
        raise unknown("precision", precision, PRECISIONS)
    opening, data = model_and_data(options)
    if precision != INT8 and (data or all_layers):
        raise UserError("--data and --all-layers are only for --precision int8.")
    if write_for_torch and (precision != "fp32" or padded or with_preprocessing):
        raise UserError("--precision, --padded and --with-preprocessing are only for ONNX files.")
    model = open_model(genotype, opening, random_seed=seed)
    if write_for_torch:
        model = replace(model, net=model.net.exportable())
        if not model.trained and write_for_torch is write_program:
            warn(RANDOM_WEIGHTS.format(seed))
        return _exported(model, out, precision, write_for_torch(model, out, overwrite))
    require_replaceable(
        out, overwrite or _is_its_runs_older_file(out, model), fingerprint(model.net)
    )
    if with_preprocessing:
        require_photos(model.card, model.net.architecture.input)
    if padded is None:
        padded = _usual_padding(model, opening.shape)
    if not model.trained:
        warn(RANDOM_WEIGHTS.format(seed))
    note_origin(model)
    model = replace(model, net=model.net.exportable())
    proto, error = _checked(model, "fp32" if precision == INT8 else precision, padded)
    content, quantisation = proto.SerializeToString(), None
    if precision == INT8:
        content, error, quantisation = quantised(model, proto, data, all_layers)
    if with_preprocessing:
        content = for_photos(onnx.load_from_string(content))
    return _exported(model, write_atomically(out, content), precision, error, quantisation)
