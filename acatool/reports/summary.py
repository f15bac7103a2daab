"""What a run's folder holds, finished or not: its facts, its result in words, and its command."""

import shlex
from collections.abc import Iterator
from functools import cached_property
from itertools import chain
from pathlib import Path

from acatool.config.merge import shortcuts_of
from acatool.config.options import KINDS, DataOptions
from acatool.config.time_limit import PREPARING, TimePlan, spelled_time
from acatool.config.values import as_text
from acatool.console import plural
from acatool.data.images import are_skewed
from acatool.evaluation.comparison import Comparison, compare_on_images, read_test
from acatool.genotype.model import Genotype
from acatool.genotype.sources import GENOTYPE_FILE, RESIDUAL, load
from acatool.genotype.stored import SETTINGS_FILE
from acatool.nets.backbone.net import BackboneArchitecture
from acatool.option import declared, flag_of
from acatool.plan.benchmark import OPTIMUM, RESIDUAL_BLOCK, RULE, standing_of
from acatool.plan.shape import make_shape
from acatool.store import files
from acatool.store.files import SEARCHED, Record, read_history, read_result
from acatool.store.folder import read_splits
from acatool.store.migration import read_run, read_study
from acatool.store.record import RunRecord

COMMANDS = {
    "search": ["search"],
    "train": ["train", GENOTYPE_FILE],
    "run": ["run"],
    "study": ["study", files.DESIGN_FILE],
    "nsa": ["nsa", "train"],
}
NETS = {SEARCHED: "a searched net", RESIDUAL: "a plain residual net"}
VERDICTS = {"better": "paid", "worse": "did not pay", "within noise": "made no clear gain"}


def _genotype_in(file: Path) -> Genotype | None:
    return load(file) if file.exists() else None


class Summary:
    """The facts of one folder. A whole run has a summary of each stage that has begun."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.record = read_run(folder)
        self.kind = self.record.kind
        # The result is as it was stored, so that an older release's lacks some keys.
        self.result = read_study(folder) if self.kind == "study" else read_result(folder)
        self.history = read_history(folder)
        self.genotype = _genotype_in(folder / GENOTYPE_FILE)
        self.benchmark = standing_of(self.genotype) if self.genotype else None
        self.chosen = _genotype_in(folder / files.CHOSEN_FILE)  # by a search within a budget
        self.search: Summary | None = self if self.kind == "search" else self._stage("search")
        self.training: Summary | None = self._stage("train")
        if self.kind in ("train", "nsa"):
            self.training = self
        # An older search stored its genotype, and no result.
        self.is_finished = bool(self.result or (self.kind == "search" and self.genotype))

    def _stage(self, name: str) -> "Summary | None":
        has_begun = self.kind == "run" and (self.folder / name / SETTINGS_FILE).exists()
        return Summary(self.folder / name) if has_begun else None

    @property
    def latency_ms(self) -> float | None:
        """Return the ONNX file's time for one image, as the budget measured it if there is one."""
        medians = {each["batch_size"]: each["median_ms"] for each in self.result.get("latency", ())}
        return self.result.get("latency_ms") or medians.get(1)

    @property
    def file_bytes(self) -> int | None:
        """Return the size of the ONNX file, if there is one."""
        file = self.folder / files.ONNX_FILE
        on_disk = file.stat().st_size if self.result and file.is_file() else None
        return self.result.get("file_bytes") or on_disk

    @property
    def mean_confidence(self) -> float:
        """Return the mean probability that the model gave its answers in the test."""
        total = sum(each["images"] * each["confidence"] for each in self.result["reliability"])
        return float(total / self.result["test_images"])

    @property
    def backbone(self) -> BackboneArchitecture | None:
        """Return the pretrained backbone that it trains, if it is one."""
        stored = self.training.record.inputs.get("architecture") if self.training else None
        return BackboneArchitecture.from_dict(stored) if stored else None

    @property
    def is_skewed(self) -> bool:
        """Tell whether the balanced accuracy leads, since the plain one would hide a rare class."""
        counts = [each["images"] for each in self.result.get("classes", ())]
        recipe = self.training.record.train if self.training else None
        return bool(counts) and (are_skewed(counts) or bool(recipe and recipe.balance))

    @property
    def ladder(self) -> list[Record]:
        """Return each budget's net of a ladder, with its `file` within the run's folder."""
        nets = self.result.get("ladder") or []
        folders = [f"{files.LADDER}/{Path(each['path']).parent.name}/" for each in nets[:-1]]
        places = zip(nets, [*folders, ""], strict=False)
        return [each | {"file": folder + files.ONNX_FILE} for each, folder in places]

    def time_spent(self, plan: TimePlan) -> list[tuple[float, str]]:
        """Return the measured seconds of each part of a run under a time limit."""
        parts = [(plan.preparing_seconds, PREPARING)]
        others = (sorted(self.folder.glob(f"{each}/*/")) for each in (files.OTHERS, files.LADDER))
        for stage in (self.folder, self.folder / "search", self.folder / "train", *chain(*others)):
            if history := read_history(stage):
                work = "the search" if stage == self.folder / "search" else "training"
                place = "" if stage == self.folder else f", in {stage.relative_to(self.folder)}/"
                seconds = sum(each["seconds"] for each in history)
                parts.append((seconds, f"{plural(len(history), 'epoch')} of {work}{place}"))
        if total := self.result.get("seconds"):
            rest = max(total - sum(seconds for seconds, _ in parts), 0)
            parts += [(rest, "all else, such as testing, exporting and timing"), (total, "in all")]
        return parts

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

    def candidates(self) -> list[Record]:
        """Return the nets that were fitted to a budget, with any validation and test accuracy."""
        folder = self.folder / "search" if self.kind == "run" else self.folder
        stored = read_result(folder, files.CANDIDATES_FILE)
        rows = [each | each["footprint"] for each in stored.get("candidates", ())]
        for row in rows:
            row["shape"] = make_shape(row["genotype"]["shape"])
            row["validation"] = row["rounds"][-1] if row["rounds"] else None
        for family, finalist in self._finalists.items():
            # A finalist is named after its family, and has the cost of one of its candidates.
            rivals = [row for row in rows if row["family"] == family]
            rivals.sort(key=lambda row: not row["footprint"].items() <= finalist.items())
            if rivals:
                rivals[0]["test_accuracy"] = finalist["test_accuracy"]
                rivals[0]["name"] += " (delivered)" if family == self.result["chosen"] else ""
        return rows + [{"name": f"{name} (did not fit)"} for name in stored.get("too_dear", ())]

    def answer(self) -> list[str]:
        """Return a few sentences that say what came out, or how far the run has come."""
        if not self.is_finished:
            return [self._progress()]
        if self.kind == "search":
            return [self._found()]
        result, sentences = self.result, [self._net(), self._accuracy()]
        if self.is_skewed:
            balanced = f"Its balanced accuracy is {result['balanced_accuracy']:.2%}."
            sentences.insert(1, f"{balanced} That is the mean over classes of unequal sizes.")
        if self.kind == "nsa" and "labels" in self.record.options:
            sentences.append(self._labels())
        if result.get("passes", 1) > 1:
            sentences.append(
                f"The accuracy and multiply-adds are of {result['passes']} passes together."
            )
        if result.get("teacher_accuracy") is not None:
            accuracy = result["teacher_accuracy"]
            sentences.append(f"Its teacher scores {accuracy:.1%}, and is no part of the net.")
        if self.latency_ms is not None:
            sentences.append(f"It takes {self.latency_ms:.3g} ms an image.")
        budget = self.record.budget
        if budget and budget.limits and "within_budget" in result:
            verdict = "within" if result["within_budget"] else "NOT within"
            subject, limit = "It is", f"the budget of {budget}"
            if self.ladder:
                subject = "The files are" if result["within_budget"] else "Some files are"
                limit = "their budgets"
            sentences.append(f"{subject} {verdict} {limit}.")
        if self.backbone:
            sentences.append(f"The licence of its pretrained weights is {self.backbone.licence}.")
        elif "chosen" in result:
            sentences.append(self._whether_the_search_paid())
        return sentences

    def _progress(self) -> str:
        for name, stage in (("training", self.training), ("search", self.search)):
            if stage and stage.history:
                epoch = len(stage.history)
                return f"This run has not finished: the {name} has ended epoch {epoch}."
        return "This run has not finished its first epoch."

    def _found(self) -> str:
        if self.chosen:
            shape = make_shape(self.chosen.shape)
            return f"{files.CHOSEN_FILE} holds the best net within the budget: {shape}."
        if self.benchmark:
            score = self.benchmark
            others = {name: f"{each['cifar10']:.2f}%" for name, each in score.references.items()}
            within = f"within {score.budget}, " if score.budget else ""
            return (
                f"In NAS-Bench-201's table the cell that it found scores {score.cifar10:.2f}% on "
                f"CIFAR-10. The residual block scores {others[RESIDUAL_BLOCK]}; {within}a rule "
                f"that sees no data gets {others[RULE]}, and the best cell {others[OPTIMUM]}."
            )
        return "The search found a genotype. How good it is shows only when it is trained."

    def _net(self) -> str:
        result, net = self.result, "a net"
        if self.backbone:
            net = f"a fine-tuned net of {self.backbone},"
        elif self.kind == "run":
            net = NETS.get(result.get("chosen", SEARCHED), "a net of random cells")
        elif self.kind == "nsa":
            net = f"one set of weights for {plural(result['architectures'], 'architecture')}"
        if self.ladder:
            net = f"a file for each of {len(self.ladder)} budgets, and for the largest {net}"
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

    def _labels(self) -> str:
        trained = self.record.options["labels"]
        in_all = self.result.get("labels_used")
        if in_all is None:  # an older result
            in_all = trained + len(read_splits(self.folder).get("validation", ()))
        return (
            f"It used {in_all:,} labels in all: {trained:,} to train, and {in_all - trained:,} of "
            "validation images to choose the epoch."
        )

    def _whether_the_search_paid(self) -> str:
        gain = self.search_gain
        if not self.result["searched"]:
            if self.search:
                return "The searched cell did not fit the budget."
            return "No cell was searched, since that pays only in a long run."
        if gain is None or gain.interval is None:
            return "Whether the search paid is not known. --compare would tell."
        low, high = gain.interval
        return (
            f"With this seed the search {VERDICTS[gain.verdict]}: {100 * gain.difference:+.1f} "
            f"points against the residual net ({100 * low:+.1f} to {100 * high:+.1f})."
        )


def _options(run: RunRecord) -> Iterator[tuple[str, object]]:
    """Yield each stored option's flag and value, unless that is its default."""
    options = dict(run.options)
    if run.search is None:  # to name a method is to ask for a search
        options.pop("method", None)
    if run.kind == "run" and run.shape is None:  # either would ask for a genotype, and no backbone
        options = {name: options[name] for name in options.keys() - {"layout", "recipe"}}
    if run.design:  # its file holds the rest
        options = {name: options[name] for name in declared(DataOptions) if name in options}
    if "max_latency" in options:
        options["max_latency"] = ",".join(f"{each:.10g}ms" for each in options["max_latency"])
    if "max_time" in options:
        options["max_time"] = spelled_time(options["max_time"])
    for name, (_, option) in declared(KINDS[run.kind].options).items():
        if name in options and (options[name] != option.default or name == "seed"):
            yield option.flag or flag_of(name), options[name]


def _settings(run: RunRecord) -> Iterator[tuple[str, object]]:
    """Yield each changed setting: by its own flag if it has one, and else by --set."""
    left = {f"{phase}.{name}": own[name] for phase, own in run.changes.items() for name in own}
    for name, setting in shortcuts_of(KINDS[run.kind]).items():
        keys = [setting] if "." in setting else [f"{phase}.{setting}" for phase in run.changes]
        values = {left.get(key) for key in keys}
        if len(values) == 1 and None not in values:
            yield flag_of(name), values.pop()
            left = {key: value for key, value in left.items() if key not in keys}
    for key, value in left.items():
        yield "--set", f"{key if len(run.changes) > 1 else key.partition('.')[2]}={value}"


def command(run: RunRecord) -> str:
    """Return the shell command that repeats a run."""
    processes = run.environment["ranks"]
    launcher = ["torchrun", "--nproc-per-node", str(processes), "-m"] if processes > 1 else []
    words = [*launcher, "acatool", *COMMANDS[run.kind]]
    if "architecture" in run.inputs:  # a backbone has no genotype
        words.remove(GENOTYPE_FILE)
    plugins = [("--plugin", file) for file in run.environment["plugins"]]
    for flag, value in (*plugins, *_options(run), *_settings(run)):
        if value is True:
            words.append(flag)
        else:
            words += [flag, as_text(value) if isinstance(value, list) else str(value)]
    return shlex.join(words)
