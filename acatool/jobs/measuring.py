"""Adding to an inspection what only running the network can tell."""

from dataclasses import replace

from acatool.config.options import DataOptions
from acatool.deploy.edge_latency import edge_latencies
from acatool.devices import choose_device
from acatool.errors import UserError
from acatool.evaluation.importance import agreement, removals
from acatool.genotype.sources import Opened
from acatool.nets.cells.target import TargetNet
from acatool.plan.inspection import ImportanceTest, Inspection
from acatool.plan.network import Plan
from acatool.plan.shape import ShapeOptions
from acatool.store.opening import ModelOptions, open_model
from acatool.store.reopen import VALIDATION, open_validation


def with_latencies(found: Inspection, plan: Plan) -> Inspection:
    """Add the latency of the whole ONNX file, and of each edge in it."""
    whole, of_edges = edge_latencies(plan)
    for name, own in of_edges.items():
        found = found.with_edge(name, latency_ms=own.milliseconds, latency_noise_ms=own.noise)
    return replace(found, latency_ms=whole.milliseconds, latency_noise_ms=whole.noise)


def with_importances(
    found: Inspection, source: Opened, shape: ShapeOptions, data: DataOptions, device: str
) -> Inspection:
    """Add what a trained model loses without each edge, and without each refill."""
    if source.weights is None:
        raise UserError(
            f"importances are those of a trained net, and {source.name} has no weights. "
            "Name a training run or its model.safetensors."
        )
    model = open_model(source, ModelOptions(shape=shape))
    assert isinstance(model.net, TargetNet)
    split = open_validation(model, data)
    if split.name != VALIDATION:
        caveat = (
            f"the model has no validation images, so the importances describe {split.name} images. "
            "An edit that you choose by them must be tested on other images."
        )
        found = replace(found, warnings=[*found.warnings, caveat])
    whole, of_edges, of_refills = removals(model.net, split.images, choose_device(device))
    for name, removal in of_edges.items():
        refill = of_refills.get(name)
        found = found.with_edge(
            name, importance=removal.loss, removal=removal, refill_removal=refill
        )
    losses = {name: removal.loss for name, removal in of_edges.items()}
    ranking = agreement(model.net.plan.genotype, losses)
    test = ImportanceTest(split.name, len(split.images), whole.loss, whole.accuracy, ranking)
    return replace(found, importance=test)
