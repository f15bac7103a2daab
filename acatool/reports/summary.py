"""What a folder holds, finished or not, in the sentences and tables of both page and terminal."""

from dataclasses import dataclass
from functools import cached_property
from math import nan
from pathlib import Path

from acatool.config.budget import Budget
from acatool.config.recipe import Recipe, SupervisedRecipe
from acatool.console import percent, plural
from acatool.errors import choose
from acatool.evaluation.comparison import Comparison, compare_on_images, read_test
from acatool.genotype.benchmark import BenchmarkScore, landmarks, score_of
from acatool.genotype.model import Genotype
from acatool.genotype.sources import GENOTYPE_FILE, RESIDUAL, load, load_shipped
from acatool.genotype.stored import SETTINGS_FILE
from acatool.plan.shape import Shape, make_shape
from acatool.reports.command import command
from acatool.reports.page import Table
from acatool.store.files import (
    CANDIDATES_FILE,
    CHOSEN_FILE,
    LADDER,
    ONNX_FILE,
    SEARCHED,
    Record,
    read_history,
    read_result,
)
from acatool.store.migration import read_run, read_study
from acatool.version import __version__

NETS = {SEARCHED: "a searched net", RESIDUAL: "a plain residual net"}
RANDOM_NET = "a net of random cells"
CANDIDATE_HEADERS = ("network", "shape", ">parameters", ">ms", "validation", ">test", "note")
VERDICTS = {"better": "paid", "worse": "did not pay", "within noise": "made no clear gain"}


@dataclass(frozen=True)
class Summary:
    """The facts of one folder. Those of a whole run's search and training are its `stages`."""

    folder: Path
    kind: str
    title: str
    note: str
    data: str
    command: str
    software: dict[str, str]  # the device and the versions that it ran with
    is_older: bool  # an earlier release began it
    missing_plugins: list[str]  # the user's own methods and operations that `command` lacks
    budget: Budget | None
    is_timed: bool
    epochs: int  # as planned
    augments: bool
    shape: Shape | None  # of the net, which a search has only within a budget
    genotype: Genotype | None
    chosen: Genotype | None  # what a search within a budget says to train
    result: Record  # as stored, so that an older release's lacks some keys
    history: list[Record]
    candidates: Record
    stages: dict[str, "Summary"]

    @property
    def search(self) -> "Summary | None":
        """Return the summary of the search, which may be this one."""
        return self if self.kind == "search" else self.stages.get("search")

    @property
    def training(self) -> "Summary | None":
        """Return the summary of the training, which may be this one."""
        return self if self.kind in ("train", "nsa") else self.stages.get("train")

    @property
    def is_finished(self) -> bool:
        """Tell whether it has ended. An older search stored its genotype, and no result."""
        return bool(self.result or (self.kind == "search" and self.genotype))

    @property
    def seconds(self) -> float:
        """Return the time that it stored, or else that of its epochs."""
        return float(self.result.get("seconds", sum(each["seconds"] for each in self.history)))

    @property
    def benchmark(self) -> BenchmarkScore | None:
        """Return the genotype's score in NAS-Bench-201, if it has one."""
        return score_of(self.genotype) if self.genotype else None

    @property
    def latency_ms(self) -> float | None:
        """Return the ONNX file's time for one image, as the budget measured it if there is one."""
        medians = {each["batch_size"]: each["median_ms"] for each in self.result.get("latency", ())}
        return self.result.get("latency_ms") or medians.get(1)

    @property
    def file_bytes(self) -> int | None:
        """Return the size of the ONNX file, if there is one."""
        file = self.folder / ONNX_FILE
        on_disk = file.stat().st_size if self.result and file.is_file() else None
        return self.result.get("file_bytes") or on_disk

    @property
    def mean_confidence(self) -> float:
        """Return the mean probability that the model gave its answers in the test."""
        total = sum(each["images"] * each["confidence"] for each in self.result["reliability"])
        return float(total / self.result["test_images"])

    @property
    def _finalists(self) -> dict[str, Record]:
        finalists = [self.result.get("searched"), *self.result.get("baselines", ())]
        return {each["name"]: each for each in finalists if each}

    @cached_property
    def search_gain(self) -> Comparison | None:
        """Compare the searched net with the residual one, if both were trained in full."""
        pair = [self._finalists.get(name, {}) for name in (SEARCHED, RESIDUAL)]
        if not all(each.get("folder") for each in pair):
            return None
        images = self.result["test_images"]
        searched, residual = (
            read_test(self.folder / each["folder"], each["test_accuracy"], images) for each in pair
        )
        return compare_on_images(searched, residual)

    def answer(self) -> list[str]:
        """Return a few sentences that say what came out, or how far the run has come."""
        if not self.is_finished:
            return [self._progress()]
        if self.kind == "search":
            return [self._found()]
        sentences = [self._net(), self._accuracy()]
        if self.result.get("passes", 1) > 1:
            passes = self.result["passes"]
            sentences.append(f"That accuracy and the multiply-adds are those of {passes} passes.")
        if self.result.get("teacher_accuracy") is not None:
            accuracy = self.result["teacher_accuracy"]
            sentences.append(f"Its teacher scores {accuracy:.1%}, and is no part of the net.")
        if self.latency_ms is not None:
            sentences.append(self._latency())
        if "chosen" in self.result:
            sentences.append(self._whether_the_search_paid())
        return sentences

    def _progress(self) -> str:
        for name, stage in (("training", self.training), ("search", self.search)):
            if stage and stage.history:
                planned = f"about {stage.epochs}" if stage.is_timed else stage.epochs
                place = f"epoch {len(stage.history)} of {planned}"
                return f"This run has not finished: the {name} has ended {place}."
        return "This run has not finished its first epoch."

    def _found(self) -> str:
        if self.chosen:
            families = {load_shipped(RESIDUAL): RESIDUAL, self.genotype: SEARCHED}
            net = NETS.get(families.get(self.chosen, ""), RANDOM_NET)
            return f"{CHOSEN_FILE} holds {net} within the budget: {make_shape(self.chosen.shape)}."
        if self.benchmark:
            ours, best = self.benchmark.cifar10, max(landmarks("cifar10").values())
            return (
                f"On CIFAR-10 this cell scores {ours:.2f}%, and NAS-Bench-201's best {best:.2f}%."
            )
        return "The search found a genotype. How good it is shows only when it is trained."

    def _net(self) -> str:
        result, net = self.result, "a net"
        if self.kind == "run":
            net = NETS.get(result.get("chosen", SEARCHED), RANDOM_NET)
        elif self.kind == "nsa":
            net = f"one set of weights for {plural(result['architectures'], 'architecture')}"
        if result.get("ladder"):
            net = f"a file for each of {len(result['ladder'])} budgets, and for the largest {net}"
        macs = f" and {result['macs']:,} multiply-adds" if result.get("macs") else ""
        return f"You got {net} with {result['parameters']:,} parameters{macs}."

    def _accuracy(self) -> str:
        result = self.result
        accuracy = result.get("torch_accuracy", result["test_accuracy"])
        images = f"{result['test_images']:,} {result['test_split']} images"
        groups = f" from {result['test_groups']:,} groups" if result.get("test_groups") else ""
        text = f"It is right on {accuracy:.2%} of {images}{groups}"
        if "onnx_accuracy" in result:
            text += f" in torch, and on {result['onnx_accuracy']:.2%} in onnxruntime"
        if result.get("test_interval"):
            text += " (95% interval {:.1%} to {:.1%})".format(*result["test_interval"])
        return f"{text}."

    def _latency(self) -> str:
        text = f"It takes {self.latency_ms:.3g} ms an image"
        if not (self.budget and self.budget.limits):
            return f"{text}."
        if self.result["within_budget"]:
            return f"{text}, and is within the budget of {self.budget}."
        if self.result.get("ladder"):
            return f"{text}, but a file missed its budget."
        return f"{text}, and is NOT within the budget of {self.budget}."

    def _whether_the_search_paid(self) -> str:
        gain = self.search_gain
        if not self.result["searched"]:
            return "No cell was searched, since that pays only in a long run."
        if gain is None or gain.interval is None:
            return "Whether the search paid is not known. --compare would tell."
        low, high = (100 * each for each in gain.interval)
        side = "above" if gain.difference > 0 else "below"
        gap = (
            f"is {100 * abs(gain.difference):.1f} points {side}" if gain.difference else "ties with"
        )
        return (
            f"With this seed the search {VERDICTS[gain.verdict]}: its net {gap} the residual one "
            f"({low:+.1f} to {high:+.1f})."
        )

    def candidates_table(self) -> Table:
        """List every candidate, with its short trainings and any test. No column is empty."""
        rows = [self._candidate_row(each) for each in self.candidates["candidates"]]
        for name in self.candidates.get("too_dear", ()):
            rows.append({"network": name, "note": "did not fit the budget"})
        headers = [header for header in CANDIDATE_HEADERS if any(row.get(header) for row in rows)]
        cells = [[row.get(header, "") for header in headers] for row in rows]
        images = self.candidates.get("validation_images")
        caption = f"Scored on {images:,} validation images" if images else "Within the budget"
        return Table(caption, headers, cells)

    def _candidate_row(self, candidate: Record) -> dict[str, str]:
        name, family, cost = candidate["name"], candidate["family"], candidate["footprint"]
        finalist = self._finalists.get(family, {})
        # An older run has several candidates of a family, and its finalist has the cost of one.
        rivals = [each for each in self.candidates["candidates"] if each["family"] == family]
        same_cost = (each for each in rivals if each["footprint"].items() <= finalist.items())
        is_finalist = candidate is next(same_cost, rivals[0])
        is_delivered = is_finalist and family == self.result.get("chosen")
        tested = finalist.get("test_accuracy") if is_finalist else None
        rounds = (
            f"{each['accuracy']:.1%}, loss {each['loss'] or nan:.3f}, epoch {each['epochs']}"
            for each in candidate["rounds"]
        )
        notes = [name if name != family else "", self.candidates.get("outcomes", {}).get(name)]
        shape = make_shape(candidate["genotype"]["shape"])
        stem = f", stem {shape.stem}" if shape.stem else ""
        return {
            "network": f"{family} (delivered)" if is_delivered else family,
            "shape": f"{plural(shape.cells, 'cell')} of {plural(shape.channels, 'channel')}{stem}",
            ">parameters": f"{cost['parameters']:,}",
            ">ms": f"{cost['latency_ms']:.3g}" if cost["latency_ms"] else "",
            "validation": "; ".join(rounds),
            ">test": "" if tested is None else percent(tested),
            "note": ": ".join(filter(None, notes)),
        }

    def ladder_table(self) -> Table:
        """List the file of each budget. The largest budget's is the run's own."""
        ladder = self.result["ladder"]
        lower = [f"{LADDER}/{Path(each['path']).parent.name}/{ONNX_FILE}" for each in ladder[:-1]]
        rows = [
            [
                f"{each['budget']:g}",
                f"{each['latency_ms']:.3g}" + ("" if each["within_budget"] else " (missed)"),
                "{:.3g} to {:.3g}".format(*each["latency_range_ms"]),
                percent(each["test_accuracy"]),
                file,
            ]
            for each, file in zip(ladder, [*lower, ONNX_FILE], strict=True)
        ]
        headers = [">budget, ms", ">ms", ">nine in ten timings", ">accuracy", "file"]
        return Table("The files", headers, rows)

    def timings_table(self) -> Table:
        """List the ONNX file's latency at each batch size."""
        rows = [
            [
                each["provider"],
                str(each["batch_size"]),
                *(f"{each[name]:.2f}" for name in ("median_ms", "p90_ms", "p99_ms")),
                f"{each['images_per_second']:,.0f}",
            ]
            for each in self.result["latency"]
        ]
        headers = ["provider", ">batch", ">median ms", ">p90 ms", ">p99 ms", ">images/s"]
        return Table("The ONNX file in onnxruntime", headers, rows)


def _augments(recipe: Recipe) -> bool:
    blanks = isinstance(recipe, SupervisedRecipe) and recipe.cutout
    moves = recipe.crop_padding or recipe.flip or recipe.resized_crop or recipe.warp
    return bool(moves or recipe.jitter or blanks)


def read_summary(folder: Path) -> Summary:
    """Read the folder of a run, a search, a training or a study."""
    run = read_run(folder)
    options, used, recipe = run.options, run.environment, run.search or run.train
    result = read_study(folder) if run.design else read_result(folder)
    titles = {
        "search": f"{options.get('method')} search",
        "train": "Training",
        "run": f"{options.get('method')} search and training",
        "nsa": f"{options.get('variant')} training",
        "study": run.design.title if run.design else "",
    }
    if "chosen" in result:
        titles["run"] = f"{NETS.get(result['chosen'], RANDOM_NET).capitalize()}, as {ONNX_FILE}"
    elif "max_time" in options or run.budget:
        titles["run"] = "A run within a budget"
    genotype = load(folder / GENOTYPE_FILE) if (folder / GENOTYPE_FILE).exists() else None
    shape = run.shape
    if run.kind == "search":  # whose stored shape is the super-net's
        shape = make_shape(genotype.shape) if genotype and "channels" in genotype.shape else None
    trained_epochs = run.train.epochs if run.train else 0
    stages = {name: folder / name for name in ("search", "train") if run.kind == "run"}
    begun = {name: path for name, path in stages.items() if (path / SETTINGS_FILE).exists()}
    return Summary(
        folder=folder,
        kind=run.kind,
        title=choose("kind of run", run.kind, titles),
        note=run.design.note if run.design else "",
        data=Path(options["data"]).name,
        command=command(run),
        software={"device": used["device"], **used["versions"]},
        is_older=used["versions"].get("acatool") != __version__,
        missing_plugins=[] if used["plugins"] else list(run.behaviours),
        budget=run.budget,
        is_timed="max_time" in options,
        epochs=run.search.all_epochs if run.search else trained_epochs,
        augments=recipe is not None and _augments(recipe),
        shape=shape,
        genotype=genotype,
        chosen=load(folder / CHOSEN_FILE) if (folder / CHOSEN_FILE).exists() else None,
        result=result,
        history=read_history(folder),
        candidates=read_result(stages.get("search", folder), CANDIDATES_FILE),
        stages={name: read_summary(path) for name, path in begun.items()},
    )
