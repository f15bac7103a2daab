"""What a run is, as one typed value. It is stored in settings.json, and compared on resume."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from acatool.config.budget import Budget, read_budget
from acatool.config.changes import OWN, typed_changes
from acatool.config.design import Design
from acatool.config.recipe import R, SupervisedRecipe, TrainingRecipe
from acatool.config.search import SearchRecipe
from acatool.config.stochastic import StochasticRecipe
from acatool.errors import UserError, brief
from acatool.genotype.stored import RUN_FORMAT, RUN_VERSION
from acatool.nets.behaviour import Behaviour, require_unchanged
from acatool.plan.shape import Shape, make_shape
from acatool.store.files import Record

ONLY_PHASE = {"search": "search", "train": "train", "nsa": "train"}  # by kind of run
# These change no result.
FREE_SETTINGS = ("cuda_graph", "triton", "compile")
FREE_IN_A_DESIGN = ("title", "note", "data", "data_dir", "images")
UNPRINTABLE = {
    "genotype": "it trains another genotype",
    "fixed_genotypes": "one of its fixed genotypes has changed",
    "data_fingerprint": "its training images or their labels have changed",
    "teacher_digest": "it had another teacher, or none",
    "weights_digest": "it started from other weights",
}


@dataclass(frozen=True, kw_only=True)
class Circumstances:
    """Recorded, but free to change when a run resumes."""

    data: str
    data_dir: str | None = None
    data_from_run: str | None = None
    hints: Mapping[str, str] = field(default_factory=dict)  # the flags that say how to read it
    weights: str | None = None
    teacher: str | None = None
    unlabelled: str | None = None
    plugins: Sequence[str] = ()  # the files that --plugin named
    changes: Mapping[str, Any] = field(default_factory=dict)  # as flags, for a page's command
    device: str = "cpu"
    ranks: int = 1
    versions: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Description:
    """Whatever a result depends on. What a kind of run lacks is None."""

    kind: str
    image_size: str | None = None
    limit: int | None = None
    group_column: str | None = None
    group_by: str | None = None
    seed: int = 0
    recipe: str
    method: str | None = None
    allocation: str | None = None
    variant: str | None = None
    labels: int | None = None
    genotype: Mapping[str, Any] | None = None
    weights_digest: str | None = None
    teacher_digest: str | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    budget: Budget | None = None
    lower_latencies: Sequence[float] | None = None  # of a ladder
    max_time: float | None = None
    most_epochs: int | None = None  # under a time limit
    compare: bool | None = None
    design: Design | None = None
    fixed_genotypes: Sequence[Mapping[str, Any]] = ()
    search: SearchRecipe | None = None
    train: SupervisedRecipe | None = None  # in a budgeted search, that of its candidates
    shape: Shape | None = None
    frame: Shape | None = None  # in a budgeted search, what its candidates start from
    data_rules: int
    data_fingerprint: str
    test_split: str
    behaviours: Mapping[str, Behaviour] = field(default_factory=dict)  # of the user's own code
    circumstances: Circumstances

    def entries(self) -> Record:
        """All but the circumstances, as JSON has them."""
        entries = asdict(self)
        del entries["circumstances"]
        entries["budget"] = self.budget.options() if self.budget and self.budget.limits else None
        entries["shape"] = self.shape and self.shape.to_dict()
        entries["frame"] = self.frame and self.frame.to_dict()
        return dict(json.loads(json.dumps(entries)))

    def to_dict(self) -> Record:
        """A run of one phase has its recipe's settings at the top, before the shape."""
        entries = self.entries()
        if self.frame:
            entries["race"] = {"train": entries.pop("train"), "frame": entries.pop("frame")}
        if self.kind in ONLY_PHASE:
            entries |= entries.pop(ONLY_PHASE[self.kind])
        entries["shape"] = entries.pop("shape")
        header = {"format": RUN_FORMAT, "version": RUN_VERSION}
        return header | entries | {"registered": list(self.behaviours)} | asdict(self.circumstances)


def _own(kind: Any, entries: Mapping[str, Any]) -> Record:
    return {each.name: entries[each.name] for each in fields(kind) if each.name in entries}


def _recipe(kind: type[R], entries: Mapping[str, Any] | None) -> R | None:
    """A setting that came with a later release has its default."""
    if entries is None:
        return None
    settings = _own(kind, entries)
    declared = {OWN: settings.pop(OWN)} if OWN in settings else {}
    return kind(**typed_changes(kind(), settings), **declared)


def description_from(stored: Mapping[str, Any]) -> Description:
    """The reverse of `to_dict`."""
    kind, entries = stored["kind"], {**stored, **stored.get("race", {})}
    if kind in ONLY_PHASE:
        entries[ONLY_PHASE[kind]] = stored
    if kind == "search":  # this one is its recipe's
        entries["allocation"] = None
    design, shape, frame = (entries.get(name) for name in ("design", "shape", "frame"))
    parts: dict[str, Any] = {
        "budget": read_budget(entries.get("budget") or {}),
        "design": design and Design(**design),
        "search": _recipe(SearchRecipe, entries.get("search")),
        "train": _recipe(
            StochasticRecipe if kind == "nsa" else TrainingRecipe, entries.get("train")
        ),
        "shape": shape and make_shape(shape),
        "frame": frame and make_shape(frame),
        "circumstances": Circumstances(**_own(Circumstances, stored)),
    }
    return Description(**_own(Description, entries) | parts)


def _differences(before: Record, now: Record) -> Iterator[tuple[str, Any, Any]]:
    """Each setting that was added, removed or changed, with both of its values."""
    for name in {**before, **now}:
        old, new = before.get(name), now.get(name)
        if old == new or name in FREE_SETTINGS:
            continue
        if name not in UNPRINTABLE and (isinstance(old, dict) or isinstance(new, dict)):
            yield from _differences(old or {}, new or {})
        else:
            yield name, old, new


def _compared(description: Description) -> Record:
    entries = description.entries()
    del entries["behaviours"]  # their numbers need only be close
    for name in FREE_IN_A_DESIGN if description.design else ():
        del entries["design"][name]
    return entries


def require_same(stored: Description, now: Description) -> None:
    for name in stored.behaviours.keys() - now.behaviours.keys():
        raise UserError(f"it ran with your own {name}. Give its --plugin, or register it first.")
    for name in now.behaviours.keys() - stored.behaviours.keys():
        raise UserError(f"it ran without your own {name}. Leave that out, or choose another --out.")
    for name, old, new in _differences(_compared(stored), _compared(now)):
        if name in UNPRINTABLE:
            raise UserError(f"{UNPRINTABLE[name]}.")
        change = f"with {name}={brief(old)}, not {brief(new)}"
        if old is None or new is None:
            change = f"without {name}" if old is None else f"with {name}={brief(old)}"
        raise UserError(f"it ran {change}. Repeat its settings, or choose another --out.")
    for name, behaviour in now.behaviours.items():
        require_unchanged(name, stored.behaviours[name], behaviour)
