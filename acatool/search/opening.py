"""A search's super-net and α, from its folder."""

from dataclasses import fields, replace
from pathlib import Path

import torch

from acatool.errors import UserError
from acatool.files import PathLike
from acatool.genotype.stored import SETTINGS_FILE, read_settings
from acatool.nets.supernet import SuperNet
from acatool.plan.shape import make_shape
from acatool.plan.supernet import plan_supernet
from acatool.search.bilevel import BilevelStep
from acatool.search.method import Method
from acatool.search.recipe import SearchRecipe
from acatool.search.searched import Searched
from acatool.seeds import seeded
from acatool.training.changes import typed_changes
from acatool.training.runs import read_checkpoint


def search_folder(run: PathLike) -> Path:
    """A search's own, or the one within a whole run's."""
    for folder in (Path(run).expanduser(), Path(run, "search").expanduser()):
        if (folder / SETTINGS_FILE).is_file() and read_settings(folder).get("kind") == "search":
            return folder
    raise UserError(f"{run} holds no search. Name the folder of `acatool search` or `acatool run`.")


def load_search(run: PathLike) -> Searched:
    """The super-net and α as the last whole epoch left them, on the CPU. The method need not be
    registered, but its operations must be."""
    folder, cpu = search_folder(run), torch.device("cpu")
    settings, checkpoint = read_settings(folder), read_checkpoint(folder)
    if checkpoint is None:
        raise UserError(f"{folder} has no checkpoint, and so no super-net.")
    state, history = checkpoint
    stored = {
        each.name: settings[each.name] for each in fields(SearchRecipe) if each.name in settings
    }
    recipe = SearchRecipe(**typed_changes(SearchRecipe(), stored))
    stage = state["stage"]
    shape = make_shape(settings["shape"], {"cells": recipe.cells_in(stage)})
    space = replace(recipe.search_space, **state["operations"])
    has_pruned = "kept" in state["architecture"]
    method = Method("", recipe, prune=(lambda _: None) if has_pruned else None)
    with seeded(cpu, 0):
        net = SuperNet(plan_supernet(shape, space, recipe.mixed_op))
        step = BilevelStep(net, method, recipe, cpu)
    step.load_state_dict(state)
    step.schedule(stage, max(len(history) - 1, 0) - stage * recipe.epochs)
    step.skip_dropout = None
    return Searched(step, len(history))
