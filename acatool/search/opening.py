"""A search's super-net and α, from its folder."""

from dataclasses import replace
from pathlib import Path

import torch

from acatool.config.search import SearchRecipe
from acatool.console import warn
from acatool.errors import UserError
from acatool.files import PathLike
from acatool.nets.behaviour import require_unchanged
from acatool.nets.cells.supernet import SuperNet
from acatool.plan.network import plan_supernet
from acatool.search.bilevel import BilevelStep
from acatool.search.methods import METHODS, own_methods
from acatool.search.methods.table import SHIPPED, Method, behaviours_in
from acatool.search.model import Searched
from acatool.seeds import seeded
from acatool.store.files import read_checkpoint
from acatool.store.migration import read_run, stored_record
from acatool.store.record import RunRecord


def search_folder(run: PathLike) -> Path:
    """Return the folder of a search, which may lie within that of a whole run."""
    for folder in (Path(run).expanduser(), Path(run, "search").expanduser()):
        stored = stored_record(folder)
        if stored and stored.kind == "search":
            return folder
    raise UserError(f"{run} holds no search. Name the folder of `acatool search` or `acatool run`.")


def _method_of(stored: RunRecord, recipe: SearchRecipe) -> Method:
    """Return a stored search's method, and refuse code that has changed since it ran."""
    name = stored.options["method"]
    is_missing = name in stored.behaviours and name not in own_methods()
    now = behaviours_in(recipe, None if is_missing else name)
    for own in now.keys() & stored.behaviours.keys():
        require_unchanged(own, stored.behaviours[own], now[own])
    if is_missing:
        warn(f"your method {name} is not registered, so α's softmax stands for its mix.")
        return SHIPPED["darts"]
    return METHODS[name] if name in stored.behaviours else SHIPPED[name]


def load_search(run: PathLike) -> Searched:
    """Open the super-net and α as the last whole epoch left them, on the CPU.

    The method need not be registered, but its operations must be.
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
    method = _method_of(stored, recipe)
    with seeded(cpu, 0):
        net = SuperNet(plan_supernet(shape, space, recipe.mixed_op))
        step = BilevelStep(net, method, recipe, cpu, pruned="kept" in state["architecture"])
    step.load_state_dict(state)
    step.schedule(stage, max(len(history) - 1, 0) - stage * recipe.epochs)
    step.skip_dropout = None
    return Searched(step, len(history))
