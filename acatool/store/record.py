"""What a run is, as one value. It is stored in settings.json, and compared on resume."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from acatool.config.budget import Budget, budgets_in
from acatool.config.design import Design
from acatool.config.options import KINDS, LAYOUT_OPTIONS, RunKind
from acatool.config.recipe import FREE_SETTINGS, OWN, Recipe, SupervisedRecipe, typed_changes
from acatool.config.search import SearchRecipe
from acatool.config.time_limit import TimeLimit
from acatool.config.values import as_text
from acatool.errors import UserError
from acatool.genotype.stored import RUN_FORMAT, RUN_VERSION
from acatool.nets.behaviour import Behaviour, require_unchanged
from acatool.option import Option, declared
from acatool.plan.shape import Shape, make_shape
from acatool.store.files import Record

DATA_RULES = 4  # the version of the rules by which images are read and fingerprinted
ENVIRONMENT = ("device", "ranks", "versions", "plugins")
# What a run works on, with the message for a resumed run that is given something else.
INPUTS = {
    "genotype": "it trains another genotype",
    "architecture": "it trains another backbone, cut or image size",
    "fixed_genotypes": "one of its fixed genotypes has changed",
    "data_fingerprint": "its training images or their labels have changed",
    "classes": "its classes have changed",
    "test_split": "it was tested on another split",
    "teacher_digest": "it had another teacher, or none",
    "weights_digest": "it started from other weights",
}


def _stored_options(kind: RunKind) -> dict[str, Option]:
    options = {name: option for name, (_, option) in declared(kind.options).items()}
    return {name: each for name, each in options.items() if each.stored and not each.sets}


def _as_json(value: Any) -> Any:
    if isinstance(value, TimeLimit):
        return value.seconds
    return json.loads(json.dumps(value, default=str))


def options_to_store(kind: RunKind, options: Mapping[str, Any]) -> Record:
    """Return those of the options that a kind of run stores. A missing one has its default."""
    values = {name: options.get(name, each.default) for name, each in _stored_options(kind).items()}
    given = (name for name, value in values.items() if value is not None and value is not False)
    return {name: _as_json(values[name]) for name in given}


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """What the user asked for, the recipes and the shape that followed, and what the run used."""

    kind: str
    options: Mapping[str, Any]
    changes: Mapping[str, Mapping[str, str]]  # by phase, the settings that the user changed
    search: SearchRecipe | None = None
    train: SupervisedRecipe | None = None
    shape: Shape | None = None
    design: Design | None = None  # of a study
    inputs: Mapping[str, Any]  # see INPUTS
    behaviours: Mapping[str, Behaviour] = field(default_factory=dict)  # of the user's own code
    environment: Mapping[str, Any]  # see ENVIRONMENT. It may change when the run resumes.
    data_rules: int = DATA_RULES
    data_from_run: str | None = None  # the data's path, relative to the run's folder

    @property
    def budget(self) -> Budget | None:
        """The run's budget, or the largest of a ladder."""
        budgets = budgets_in(self.options)
        return budgets[-1] if budgets else None

    def to_dict(self) -> Record:
        """Return the content of settings.json. A run of one phase has its settings at the top."""
        whole, phases = asdict(self), KINDS[self.kind].phases
        recipes = {phase: whole[phase] for phase in phases}
        return {
            "format": RUN_FORMAT,
            "version": RUN_VERSION,
            "kind": self.kind,
            **self.options,
            "changes": self.changes,
            **(whole[next(iter(phases))] if len(phases) == 1 else recipes),
            "shape": self.shape.to_dict() if self.shape else None,
            **{name: whole[name] for name in ("design", "behaviours", "data_rules")},
            **self.inputs,
            **self.environment,
        }


def _recipe_from(kind: type[Recipe], entries: Mapping[str, Any]) -> Any:
    """Read a stored recipe. A setting that came with a later release has its default."""
    settings = {each.name: entries[each.name] for each in fields(kind) if each.name in entries}
    own = {OWN: settings.pop(OWN)} if OWN in settings else {}
    return kind(**typed_changes(kind(), settings), **own)


def record_from(stored: Mapping[str, Any]) -> RunRecord:
    """Read the content of a settings.json of the present version."""
    kind = KINDS[stored["kind"]]
    recipes = {}
    for phase, recipe in kind.phases.items():
        entries = stored if len(kind.phases) == 1 else stored.get(phase)
        recipes[phase] = _recipe_from(recipe, entries) if entries else None
    inputs = {name: stored[name] for name in INPUTS if stored.get(name)}
    return RunRecord(
        kind=kind.name,
        options=options_to_store(kind, stored),
        changes=stored["changes"],
        shape=make_shape(stored["shape"]) if stored.get("shape") else None,
        design=Design(**stored["design"]) if stored.get("design") else None,
        inputs=inputs | {"data_fingerprint": stored["data_fingerprint"]},
        behaviours=stored["behaviours"],
        environment={name: stored[name] for name in ENVIRONMENT},
        data_rules=stored["data_rules"],
        data_from_run=stored.get("data_from_run"),
        **recipes,
    )


Difference = tuple[str, Any, Any]  # a name, the stored value, and the one that is asked for now


def _changed_options(stored: RunRecord, now: RunRecord) -> Iterator[Difference]:
    shape = stored.shape.to_dict() if stored.shape else {}
    for name, option in _stored_options(KINDS[stored.kind]).items():
        before, after = stored.options.get(name), now.options.get(name)
        is_as_built = after is not None and after == shape.get(name)
        if name in LAYOUT_OPTIONS and (is_as_built or "weights" in now.options):
            continue  # trained weights bring their own layout, and are compared themselves
        if before != after and not option.may_change:
            yield name, before, after


def _changed_settings(stored: RunRecord, now: RunRecord) -> Iterator[Difference]:
    """A setting may be given as it was at first, or with the value that the recipe has."""
    for phase, changed in stored.changes.items():
        asked, recipe = now.changes.get(phase, {}), getattr(stored, phase)
        for name in {**changed, **asked}:
            before, after = changed.get(name), asked.get(name)
            if before == after or name in FREE_SETTINGS:
                continue
            if after is None or recipe is None:
                yield name, before, after
                continue
            ((key, value),) = typed_changes(recipe, {name: after}).items()
            used = getattr(recipe, key)
            if key == OWN:
                used, value = used[name], value[name]
            if used != value:
                yield name, used, value


def _changed_entries(before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[Difference]:
    for name in {**before, **after}:
        old, new = before.get(name), after.get(name)
        if isinstance(old, dict) or isinstance(new, dict):
            yield from _changed_entries(old or {}, new or {})
        elif old != new and name not in ("title", "note"):
            yield name, old, new


def require_same_request(stored: RunRecord, now: RunRecord) -> None:
    """Refuse to resume a run with other options or settings, and name the first that differs."""
    if stored.kind != now.kind:
        raise UserError(f"it is a {stored.kind}, and not a {now.kind}. Choose another --out.")
    designs: list[Mapping[str, Any]] = [{}, {}]
    if stored.design and now.design:  # a study may grow
        designs = [asdict(stored.design.with_additions(now.design)), asdict(now.design)]
    differences = [
        *_changed_options(stored, now),
        *_changed_settings(stored, now),
        *_changed_entries(*designs),
    ]
    for name, old, new in differences:
        change = f"without {name}" if old is None else f"with {name}={as_text(old)[:60]}"
        if old is not None and new is not None:
            change += f", not {as_text(new)[:60]}"
        raise UserError(f"it ran {change}. Repeat its settings, or choose another --out.")


def _without_additions(stored: RunRecord, now: RunRecord) -> RunRecord:
    """Leave out of a study's new record the genotypes and the code that only its new rows use."""
    if not (stored.design and now.design) or stored.design == now.design:
        return now
    methods = {method for _, method, *_ in stored.design.searches()}
    old = {
        name: each
        for name, each in now.behaviours.items()
        if name in {*stored.behaviours, *methods}
    }
    fixed = dict(zip(now.design.genotypes, now.inputs["fixed_genotypes"], strict=True))
    inputs = {**now.inputs, "fixed_genotypes": [fixed[name] for name in stored.design.genotypes]}
    return replace(now, behaviours=old, inputs=inputs)


def require_same_inputs(stored: RunRecord, now: RunRecord) -> None:
    """Refuse to resume a run on other images, weights or genotypes, or with other code."""
    now = _without_additions(stored, now)
    for name in stored.behaviours.keys() - now.behaviours.keys():
        raise UserError(f"it ran with your own {name}. Give its --plugin, or register it first.")
    for name in now.behaviours.keys() - stored.behaviours.keys():
        raise UserError(f"it ran without your own {name}. Leave that out, or choose another --out.")
    for name, message in INPUTS.items():
        if stored.inputs.get(name) != _as_json(now.inputs.get(name) or None):
            raise UserError(f"{message}.")
    for name, behaviour in now.behaviours.items():
        require_unchanged(name, stored.behaviours[name], behaviour, settings=bool(stored.design))
