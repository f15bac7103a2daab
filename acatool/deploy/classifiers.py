"""A trained network ready to classify, whether it runs in torch or in onnxruntime."""

from dataclasses import dataclass
from pathlib import Path

from acatool.deploy.runtime import Session, is_onnx
from acatool.deploy.weights import Weights, trained_model
from acatool.errors import within
from acatool.genotype.sources import Source, open_source
from acatool.genotype.stored import read_description
from acatool.plan.shape import Shape, ShapeOptions, make_shape
from acatool.training.devices import choose_device
from acatool.training.models import read_model
from acatool.training.scoring import Classify, torch_classifier


@dataclass(frozen=True)
class Classifier:
    classify: Classify
    shape: Shape
    classes: tuple[str, ...]
    crop_fraction: float
    provider: str
    file: Path | None


def open_classifier(
    source: Source, device: str, weights: Weights, options: ShapeOptions
) -> Classifier:
    if is_onnx(source) and weights.file is None:
        path = Path(str(source))
        session = Session(path, device)
        with within(path):
            description = read_description(path)
        shape, classes = make_shape(description["shape"]), tuple(description["classes"])
        return Classifier(
            session, shape, classes, description["crop_fraction"], session.provider, path
        )
    chosen, opened = choose_device(device), open_source(source)
    model = trained_model(opened, weights, options) or read_model(source)  # which then refuses
    classify, shape = torch_classifier(model.net, chosen), model.net.plan.shape
    provider = f"torch {chosen.type}"
    return Classifier(classify, shape, model.classes, model.crop_fraction, provider, opened.weights)
