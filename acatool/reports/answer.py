"""What a run's page opens with: what you got, how good and how sure that is, and what is next."""

from collections.abc import Iterator
from pathlib import Path

from acatool.budget.race import SEARCHED
from acatool.console import plural
from acatool.genotype.benchmark import landmarks, score_of
from acatool.genotype.sources import GENOTYPE_FILE, RESIDUAL, load, load_shipped
from acatool.reports.budget import search_gain
from acatool.store.description import Description
from acatool.store.files import CHOSEN_FILE, ONNX_FILE, Record

NETS = {SEARCHED: "a searched net", RESIDUAL: "a plain residual net"}


def chosen_net(family: str) -> str:
    return NETS.get(family, "a net of random cells")


def _accuracy(result: Record) -> str:
    groups = f" in {result['test_groups']:,} groups" if result.get("test_groups") else ""
    text = (
        f"right on {result['test_accuracy']:.1%} of {result['test_images']:,} "
        f"{result['test_split']} images{groups}"
    )
    if interval := result.get("test_interval"):
        text += " (95% interval {:.1%} to {:.1%})".format(*interval)
    return text


def _within(run: Description, result: Record) -> str:
    if not (run.budget and run.budget.limits):
        return ""
    if result["within_budget"]:
        return f", within the budget of {run.budget}"
    return ", but a file missed its budget" if result.get("ladder") else ", which misses its budget"


def _whether_the_search_paid(folder: Path, result: Record) -> str:
    if not result["searched"]:
        return "No cell was searched, since the time was better spent on training."
    gain = search_gain(folder, result)
    if gain is None or gain.interval is None:
        return "Whether the search paid is not known, since only one finalist was trained in full."
    low, high = (100 * each for each in gain.interval)
    if not gain.difference:
        standing = "ties with"
    else:
        side = "above" if gain.difference > 0 else "below"
        standing = f"is {100 * abs(gain.difference):.1f} points {side}"
    verdict = {"better": "paid", "worse": "did not pay"}.get(gain.verdict, "made no clear gain")
    gap = f"its net {standing} the residual one ({low:+.1f} to {high:+.1f})"
    return f"With this seed the search {verdict}: {gap}."


def _of_a_net(folder: Path, run: Description, result: Record) -> Iterator[str]:
    has_file = run.kind == "run"
    if "chosen" in result:
        net = chosen_net(result["chosen"])
        if ladder := result.get("ladder"):
            net = f"a file for each of {len(ladder)} budgets, and for the largest {net}"
        yield (
            f"You got {net} that is {_accuracy(result)} and takes "
            f"{result['latency_ms']:.3g} ms an image{_within(run, result)}."
        )
        yield _whether_the_search_paid(folder, result)
    elif run.kind == "nsa":
        yield (
            f"You got one set of weights for {plural(result['architectures'], 'architecture')}, "
            f"which is {_accuracy(result)}."
        )
        if result["passes"] > 1:
            yield f"That accuracy and the multiply-adds are those of {result['passes']} passes."
    else:
        yield f"You got {NETS[SEARCHED] if has_file else 'a net'} that is {_accuracy(result)}."
    step = f"try {ONNX_FILE} with acatool predict" if has_file else "ship it with acatool export"
    yield f"Next, {'read the warnings below, and ' if result.get('warnings') else ''}{step}."


def _of_a_search(folder: Path) -> Iterator[str]:
    genotype = load(folder / GENOTYPE_FILE)
    if (folder / CHOSEN_FILE).exists():
        families = {load_shipped(RESIDUAL): RESIDUAL, genotype: SEARCHED}
        net = chosen_net(families.get(load(folder / CHOSEN_FILE), ""))
        yield f"The race chose {net}, by short trainings. It has seen no test image."
        yield f"Next, give {CHOSEN_FILE} to acatool train."
    elif score := score_of(genotype):
        yield (
            f"The search found a cell that NAS-Bench-201 scores at {score.cifar10:.2f}% on "
            f"CIFAR-10, where the best has {max(landmarks('cifar10').values()):.2f}%."
        )
        yield "That is one seed. Next, compare several with acatool study."
    else:
        yield "The search found the cells below. How good they are is not known until they train."
        yield "Next, give this folder to acatool train, or hold it against random cells in a study."


def answer(folder: Path, run: Description, result: Record) -> str:
    """Of a run that has finished."""
    sentences = _of_a_search(folder) if run.kind == "search" else _of_a_net(folder, run, result)
    return " ".join(sentences)
