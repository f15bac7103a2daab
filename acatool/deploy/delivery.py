"""The end of a whole run: its diagram, and its ONNX file, tested and timed."""

from dataclasses import dataclass, replace
from pathlib import Path

from acatool.console import warn
from acatool.deploy.bench import Timing, bench
from acatool.deploy.export import export
from acatool.deploy.predictors import open_predictor
from acatool.deploy.quantise import INT8
from acatool.deploy.runtime import usable_device
from acatool.draw.render import render
from acatool.errors import UserError
from acatool.evaluation.scoring import require_finite, score
from acatool.genotype.model import Genotype
from acatool.plan.layers import Cost
from acatool.plan.shape import Shape
from acatool.store.files import DIAGRAM_FILE, ONNX_FILE, RIGHT_IN_FILE, write_answers
from acatool.store.opening import ModelOptions
from acatool.training.setup import Setup
from acatool.training.testing import Trained, beside_teacher, report_test

SECONDS, HURRIED_SECONDS = 1.0, 0.1  # for each batch size; the second under a time limit


@dataclass(frozen=True)
class Outcome(Trained):
    genotype: Genotype
    onnx_accuracy: float
    latency: list[Timing]
    torch_accuracy: float


def draw_cells(genotype: Genotype, shape: Shape, folder: Path) -> None:
    try:
        shaped = replace(genotype, shape=shape.to_dict())
        render(shaped, folder / DIAGRAM_FILE, strengths=genotype.has_strengths)
    except UserError as error:  # a bare GPU node has no graphviz, and should still train
        warn(f"no diagram was drawn: {error}")


def export_and_test(setup: Setup, trained: Trained, file: Path) -> tuple[Trained, float]:
    """The figures to report, which with fewer bits are the file's own; and the file's accuracy."""
    budget = setup.options.budget
    precision = budget.precision if budget else "fp32"
    export(
        trained.folder,
        file,
        precision=precision,
        padded=False if budget and budget.limits_counts else None,
        all_layers=precision == INT8,  # as it was timed within the budget
        data=setup.options.data if precision == INT8 else None,
    )
    predictor = open_predictor(file, usable_device(file, str(setup.device)), ModelOptions())
    scores = score(predictor.members, setup.data.open_test().images)
    require_finite(scores.losses)
    if precision != "fp32":
        write_answers(trained.folder, scores.right, None, RIGHT_IN_FILE)
        of_file = report_test(setup, scores, trained.folder, Cost(trained.parameters, trained.macs))
        trained = beside_teacher(of_file, trained.teacher_accuracy, setup.data.train.size)
    return trained, scores.accuracy


def deliver(setup: Setup, folder: Path, genotype: Genotype, trained: Trained) -> Outcome:
    file, budget = folder / ONNX_FILE, setup.options.budget
    tested, accuracy = export_and_test(setup, trained, file)
    device = usable_device(file, str(setup.device))
    providers, threads = ([budget.provider], budget.threads) if budget else ([], None)
    seconds = HURRIED_SECONDS if setup.options.max_time else SECONDS
    timed = bench(file, device=device, providers=providers, threads=threads, seconds=seconds)
    return Outcome(
        **vars(replace(tested, folder=folder)),
        genotype=genotype,
        onnx_accuracy=accuracy,
        latency=timed.results,
        torch_accuracy=trained.test_accuracy,
    )
