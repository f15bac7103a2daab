"""A search within a budget, from its options to its finalists."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from acatool import ranks
from acatool.deploy.emit_cells import BLOCK
from acatool.deploy.gauge import MARGIN, FileGauge
from acatool.errors import UserError
from acatool.genotype.model import Genotype
from acatool.genotype.stored import SETTINGS_FILE
from acatool.plan.budget import Budget
from acatool.plan.fitting import Fitter
from acatool.plan.shape import COMPACT, stems_for
from acatool.search.foresight import try_own_operations
from acatool.search.halving import DEPTHS, Frames, Halving, require_feasible
from acatool.search.methods import BUDGET_METHOD
from acatool.search.progressive import Strengths
from acatool.search.proposals import proposals
from acatool.search.race import Entrant, Race
from acatool.search.recipe import SearchRecipe
from acatool.search.run import Found, run_search_job
from acatool.training.ending import card_of
from acatool.training.recipe import TrainingRecipe
from acatool.training.setup import Job

MOST_CHANNELS = 96  # unless the user allows more. A loose budget should not take days to fill.
SPARE_BYTES = 1024  # trained weights may need a few more nodes than random ones


def with_defaults(options: Mapping[str, Any], budget: Budget) -> dict[str, Any]:
    """What a budget makes the default."""
    if "allocation" in options:
        raise UserError("a budget allocates the channels itself. Leave --allocation out.")
    blocks = {"align": BLOCK} if budget.needs_file else {}
    return {"layout": COMPACT, "method": BUDGET_METHOD, "recipe": "modern", **blocks, **options}


class BudgetedSearch:
    """Making one refuses a budget that nothing can meet, and writes nothing."""

    def __init__(
        self, search: Job[SearchRecipe], training: Job[TrainingRecipe], budget: Budget
    ) -> None:
        self.search, self.training, self.budget = search, training, budget
        setup, shape = training.setup, training.shape
        asked = setup.changes["train"]
        has_free_stem = shape.layout == COMPACT and "stem" not in setup.options
        self.frames = Frames(
            base=shape,
            stems=tuple(stems_for(shape.input)) if has_free_stem else (shape.stem,),
            depths=(shape.cells,) if "cells" in asked else DEPTHS,
        )
        self.fitter = Fitter(
            budget=budget,
            gauge=FileGauge(budget, card_of(setup), str(setup.device)),
            margin=MARGIN,
            spare_bytes=SPARE_BYTES,
            most_channels=shape.channels if "channels" in asked else MOST_CHANNELS,
        )
        try_own_operations(search.recipe, shape, "direct")
        self.finalists: list[Entrant] = []
        out = setup.options.get("out")
        if not (out and Path(out, SETTINGS_FILE).exists()):  # a resumed run has passed this
            ranks.on_leader(lambda: require_feasible(self.fitter, self.frames, search.recipe))

    def _decide(self, found: Strengths, selected: Genotype, folder: Path) -> Genotype:
        space, strengths = found
        proposed = proposals(selected, strengths, space, self.search.setup.seed)
        halving = Halving(Race(self.training, self.fitter, folder), self.frames, self.search.recipe)
        origin = {**selected.provenance, "budget": str(self.budget)}
        self.finalists = halving.finalists(proposed, origin)
        return self.finalists[0].genotype

    def run(self, folder: Path | None = None) -> Found:
        job = self.search.into(folder) if folder else self.search
        racing = {"train": asdict(self.training.recipe), "frame": self.training.shape.to_dict()}
        return run_search_job(job, self._decide, budget=self.budget.options(), race=racing)
