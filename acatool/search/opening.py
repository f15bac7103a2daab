"""A search's super-net and α, from its folder."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NoReturn

import torch

from acatool.config.search import SearchRecipe
from acatool.errors import UserError, how_to_supply
from acatool.files import PathLike
from acatool.nets.behaviour import require_unchanged
from acatool.nets.cells.supernet import SuperNet
from acatool.plan.network import plan_supernet
from acatool.search.bilevel import BilevelStep
from acatool.search.methods import METHODS, own_methods
from acatool.search.methods.table import SHIPPED, Method, behaviours_in
from acatool.search.model import Searched, by_kind
from acatool.seeds import seeded
from acatool.store.files import SCORES_FILE, Record, read_checkpoint
from acatool.store.migration import read_run, stored_record
from acatool.store.record import RunRecord


def search_folder(run: PathLike) -> Path:
    """Return the folder of a search, which may lie within that of a whole run."""
    for folder in (Path(run).expanduser(), Path(run, "search").expanduser()):
        stored = stored_record(folder)
        if stored and stored.kind == "search":
            if stored.search and stored.search.samples:
                raise UserError(
                    f"the search in {run} sampled whole cells, so it has no super-net and no "
                    f"strengths. Its {SCORES_FILE} lists the cells."
                )
            return folder
    raise UserError(f"{run} holds no search. Name the folder of `acatool search` or `acatool run`.")


def _method_of(stored: RunRecord, recipe: SearchRecipe) -> Method | None:
    """Return a stored search's method, if it is registered. Refuse code that has changed since."""
    name = stored.options["method"]
    is_missing = name in stored.behaviours and name not in own_methods()
    now = behaviours_in(recipe, None if is_missing else name)
    for own in now.keys() & stored.behaviours.keys():
        require_unchanged(own, stored.behaviours[own], now[own])
    if is_missing:
        return None
    return METHODS[name] if name in stored.behaviours else SHIPPED[name]


def _mixed_by_softmax(stored: RunRecord, step: BilevelStep, history: list[Record]) -> bool:
    """Tell whether a step that mixes by α's softmax computes what the stored search did."""
    name = stored.options["method"]
    before, now = stored.behaviours[name], step.method.behaviour(step.recipe)
    try:
        require_unchanged(name, {"mix": before.get("mix")}, {"mix": now["mix"]})
    except UserError:
        return False
    if not history or step.architecture.prunes:  # pruning follows an epoch's record
        return True
    # The fingerprint knows only the first epochs, and a mix may change later.
    tables = history[-1]["strengths"], by_kind(step.strengths())
    recorded, computed = (torch.tensor(list(each.values())) for each in tables)
    return torch.allclose(recorded, computed)


def _refuse_mix(method: str, *_: object) -> NoReturn:
    raise UserError(
        f"this needs the mix of the method {method}, which is not registered. "
        f"{how_to_supply('method')} Then open the search again."
    )


def load_search(run: PathLike) -> Searched:
    """Open the super-net and α as the last whole epoch left them, on the CPU.

    Its operations must be registered. Without its method, whatever needs the mix is refused,
    unless that was α's softmax.
    """
    folder, cpu = search_folder(run), torch.device("cpu")
    stored, checkpoint = read_run(folder), read_checkpoint(folder)
    if checkpoint is None:
        raise UserError(f"{folder} has no checkpoint, and so no super-net.")
    state, history = checkpoint
    recipe, stage = stored.search, state["stage"]
    assert recipe is not None
    assert stored.shape is not None
    shape = replace(stored.shape, cells=recipe.cells_in(stage))
    space = replace(recipe.search_space, **state["operations"])

    def restored(method: Method) -> BilevelStep:
        with seeded(cpu, 0):
            net = SuperNet(plan_supernet(shape, space, recipe.mixed_op))
            step = BilevelStep(net, method, recipe, cpu, pruned="kept" in state["architecture"])
        step.load_state_dict(state)
        step.schedule(stage, max(len(history) - 1, 0) - stage * recipe.epochs)
        step.skip_dropout = None
        return step

    method = _method_of(stored, recipe)
    step = restored(method or SHIPPED["darts"])
    if method is None and not _mixed_by_softmax(stored, step, history):
        step = restored(replace(step.method, mix=partial(_refuse_mix, stored.options["method"])))
    return Searched(step, len(history))
