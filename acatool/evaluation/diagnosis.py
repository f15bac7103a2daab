"""The NSA paper's diagnostics of a trained net. They read a run's model and never write it."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import asdict, dataclass
from math import sqrt
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, Unpack

import torch
from torch import Tensor

from acatool.config.options import DataOptions
from acatool.console import progress
from acatool.data.images import Images, evenly
from acatool.data.seen import apart_from
from acatool.data.stores import as_read
from acatool.devices import choose_device
from acatool.draw.plots import Panel, Plot, histograms, learning_curves, lines
from acatool.errors import UserError, require_whole
from acatool.evaluation.results import Z
from acatool.evaluation.scoring import separation
from acatool.files import PathLike, write_json
from acatool.genotype.wiring import FIRST_UNSEEN_SEED, seeded_links
from acatool.kernels.backends import full_precision, recycled_memory
from acatool.nets.nsa.ensemble import choice_of, ensemble_of
from acatool.nets.nsa.network import Choice, StochasticNet
from acatool.seeds import seeded
from acatool.store.files import RESULT_HEADER, Record, read_history
from acatool.store.opening import read_stochastic
from acatool.store.reopen import open_test, run_of, seed_of

DIAGNOSIS_FILE, FIGURE_FILE = "diagnosis.json", "diagnosis.svg"
FIXED_BATCH, MAX_COMPARED = 1000, 500


@dataclass(frozen=True)
class Accuracies:
    """Each architecture's test accuracy, under the two kinds of batch-norm statistics."""

    running: list[float]
    batch: list[float]


@dataclass(frozen=True)
class Diagnosis:
    """The measurements of `nsa_diagnose`, and the figure that shows them."""

    figure: Path
    test_images: int
    learning_curves: list[Record]
    seen: Accuracies
    batch_norm_gap: float  # the mean over the seen architectures of |batch - running|
    mean_variance: float  # var(μ)
    fixed_batch: int
    unseen: Accuracies | None  # None if the net cannot run any
    seen_auc: dict[str, float] | None
    ensemble_accuracy: list[float]  # of the first 1, 2, ... passes


def _with_batch_statistics(net: StochasticNet) -> StochasticNet:
    """Return a copy without running statistics, which so has none to overwrite."""
    copy = deepcopy(net)
    torch.func.replace_all_batch_norm_modules_(copy)
    return copy


def _accuracies(
    title: str,
    net: StochasticNet,
    choices: Sequence[Choice],
    test: Images,
    batch_size: int,
    drops: bool = False,
) -> tuple[list[float], list[float]]:
    """Test each choice alone, and the mean softmax of the first 1, 2, ... of them."""
    # Shuffled, since batch statistics need mixed classes; and in batches of about equal size.
    order = torch.randperm(len(test), generator=torch.Generator().manual_seed(0))
    batches, device = order.tensor_split(max(len(test) // batch_size, 1)), net.links.device
    right = torch.zeros(2, len(choices), dtype=torch.float64)
    with progress(title, len(batches) * len(choices)) as advance:
        for index, stored in zip(batches, test.fetch(batches), strict=True):
            images, passes = test.pixels(stored).to(device), []
            for choice in choices:
                passes.append(net(images, choice, drops=drops).softmax(1).cpu())
                advance()
            alone = torch.stack(passes)
            predictions = torch.stack([alone, alone.cumsum(0)]).argmax(3)  # 2 × choices × images
            right += (predictions == test.labels[index]).sum(2)
    each, together = (right / len(test)).tolist()
    return each, together


def mean_variance(net: StochasticNet, images: Tensor, draws: int) -> float:
    """Measure how the last batch norm's mean moves as architectures are drawn as in training."""
    copy, means = _with_batch_statistics(net), []
    last = copy.stages[-1].nodes[-1].get_submodule("norm")
    last.register_forward_pre_hook(lambda _, inputs: means.append(inputs[0].mean((0, 2, 3))))
    with progress("var(μ)", draws) as advance:
        for _ in range(draws):
            index = copy.draw(len(images) if net.family.per_example else 1)
            copy(images, copy.choose(index), drops=True)
            advance()
    return float(torch.stack(means).double().var(0).mean())


class Noise(NamedTuple):
    """How far a diagnosis's figures stray by chance, in 19 cases of 20."""

    accuracy: float  # from the luck of the test images
    auc: float  # from 0.5, by the luck of the architectures, as in the Mann-Whitney test


def noise_in(found: Record) -> Noise:
    """Return the noise of a diagnosis, as diagnosis.json has it."""
    accuracy, seen = fmean(found["seen"]["running"]), len(found["seen"]["running"])
    unseen = len(found["unseen"]["running"]) if found["unseen"] else seen
    of_accuracy = sqrt(accuracy * (1 - accuracy) / found["test_images"])
    return Noise(Z * of_accuracy, Z * sqrt((seen + unseen + 1) / (12 * seen * unseen)))


def diagnosis_panels(found: Record) -> list[Panel]:
    """Return the plots of a diagnosis, as diagnosis.json has it."""
    seen, unseen, ensemble = found["seen"], found["unseen"], found["ensemble_accuracy"]
    modes = {f"{mode} statistics": values for mode, values in seen.items()}
    title = f"Batch norm: gap {found['batch_norm_gap']:.2%}, var(μ) {found['mean_variance']:.2g}"
    sizes = range(1, len(ensemble) + 1)
    growth = {"": (sizes, ensemble)}
    limits = (max(min(ensemble) - 0.005, 0), min(max(ensemble) + 0.005, 1))
    panels = [
        histograms(title, "test accuracy", modes),
        lines("The ensemble", "passes", growth, y_label="test accuracy", limits=limits),
    ]
    for mode, auc in (found["seen_auc"] or {}).items():
        samples = {"seen": seen[mode], "unseen": unseen[mode]}
        title = f"With {mode} statistics: AUC {auc:.2f}"
        panels.append(histograms(title, "test accuracy", samples))
    return panels


def nsa_diagnose(
    run: PathLike,
    *,
    architectures: int = 100,
    limit: int | None = None,
    device: str = "auto",
    out: PathLike | None = None,
    **data: Unpack[DataOptions],
) -> Diagnosis:
    """Write diagnosis.json and diagnosis.svg, by default into the run. `limit` caps the images."""
    require_whole("--architectures", architectures, 2, MAX_COMPARED)
    model, net = read_stochastic(run)
    place, stored = choose_device(device), run_of(model)
    net.to(place)
    source, unseen_images = open_test(model, data)
    test, pool = unseen_images.images, source.open()
    pool = apart_from(pool, test) or pool  # var(μ) is measured on training images, if there are any
    fixed = as_read(evenly(pool, FIXED_BATCH, 0), source.preprocessing)
    if limit is not None:
        require_whole("--limit", limit, 2, 10**12)
        test, fixed = evenly(test, limit, 0), evenly(fixed, limit, 0)
    if len(test) < 2:
        raise UserError("batch statistics need at least 2 test images.")
    trained_at = stored.train.batch_size if stored and stored.train else 128
    fresh = _with_batch_statistics(net)

    def compare(title: str, choices: Sequence[Choice]) -> tuple[Accuracies, list[float]]:
        running, together = _accuracies(title, net, choices, test, max(trained_at, 256))
        batch, _ = _accuracies(title, fresh, choices, test, trained_at)
        return Accuracies(running, batch), together

    with torch.no_grad(), full_precision(), recycled_memory(), seeded(place, seed_of(model)):
        count = min(architectures, len(net.links))
        seen, curve = compare("seen", [choice_of(net, index) for index in range(count)])
        if net.family.dropout:
            passes = ensemble_of(net, passes=architectures).choices
            _, curve = _accuracies("ensemble", net, passes, test, trained_at, drops=True)
        unseen, auc = None, None
        if net.family.runs_unseen:
            seeds = range(FIRST_UNSEEN_SEED, FIRST_UNSEEN_SEED + architectures)
            strangers = torch.from_numpy(seeded_links(seeds, net.shape.cells)).to(place)
            unseen, _ = compare("unseen", list(map(Choice, strangers.split(1))))
            auc = {mode: separation(vars(seen)[mode], vars(unseen)[mode]) for mode in vars(seen)}
        images = torch.cat([pixels for pixels, _ in fixed.chunks()]).to(place)
        variance = mean_variance(net, images, architectures)
    home = model.file.parent if model.file else Path(run)
    folder, history = Path(out or home), read_history(home)
    gap = fmean(abs(a - b) for a, b in zip(seen.batch, seen.running, strict=True))
    diagnosis = Diagnosis(
        figure=folder / FIGURE_FILE,
        test_images=len(test),
        learning_curves=history,
        seen=seen,
        batch_norm_gap=gap,
        mean_variance=variance,
        fixed_batch=len(fixed),
        unseen=unseen,
        seen_auc=auc,
        ensemble_accuracy=curve,
    )
    found = {name: value for name, value in asdict(diagnosis).items() if name != "figure"}
    write_json(folder / DIAGNOSIS_FILE, RESULT_HEADER | found)
    curves = learning_curves(history) if history else []
    Plot([*curves, *diagnosis_panels(found)], 2).write(diagnosis.figure)
    return diagnosis
