"""Every decision of a budgeted run, with scripted scores and a false clock."""

from dataclasses import replace

import pytest
from acatool.budget.race import Race, Rung

import acatool
from acatool.budget.fitting import counted
from acatool.config.budget import read_budget
from acatool.config.options import Options
from acatool.plan.inspection import stages
from acatool.plan.network import make_plan
from acatool.plan.shape import make_shape

SHAPE = make_shape({"layout": "compact", "align": 8})
FREE = Options(changes={"train": {}})
RUNGS = stages.Rungs(first=1, last=3)
CELLS = [acatool.sample("dense", seed=seed, nodes=2, chain=True) for seed in range(8)]


def false_clock(plan):
    return replace(counted(plan), latency_ms=0.01 + plan.cost.macs / 1e8, file_bytes=plan.cost.macs)


def race_of(script, **limits):
    """The script has (accuracy, loss) by a name's start, or by that and the epochs."""
    trained = []

    def trainer(name, plan, epochs):
        trained.append((name, epochs))
        for key, scores in script.items():
            start, only = key if isinstance(key, tuple) else (key, epochs)
            if name.startswith(start) and only == epochs:
                return Rung(epochs, *scores)
        return Rung(epochs, 0.5, 9)

    budget = read_budget(limits or {"max_latency": 0.1})
    return Race(stages.make_fitter(FREE, budget, SHAPE, false_clock), trainer), trained


def select(race, cells=CELLS):
    entries = stages.Entries(cells, acatool.load("resnet"))
    return stages.select(race, stages.choose_frames(FREE, SHAPE), RUNGS, entries)


def test_the_best_quarter_by_loss_goes_on_and_the_last_rung_decides():
    race, trained = race_of(
        {
            ("proposal 3", 1): (0.1, 1.0),
            ("proposal 6", 1): (0.1, 1.1),
            ("proposal 1", 1): (0.9, 1.2),
            ("proposal 2", 1): (0, None),
            "proposal 6, allocated": (0.9, 0.8),
            ("proposal 6", 3): (0.6, 0.7),
        }
    )
    searched, _ = select(race).finalists
    longer = {name for name, epochs in trained if epochs == 3 and name.startswith("proposal")}
    assert longer == {"proposal 3", "proposal 6", "proposal 6, allocated"}
    assert searched.name == "proposal 6"
    assert race.outcomes.keys() == {name for name, each in race.candidates.items() if each}
    assert race.outcomes["proposal 1"].startswith("not among the quarter")
    assert race.outcomes["proposal 3"].startswith("went on")
    assert race.outcomes["proposal 6"] == "chosen"


def test_a_wider_allocated_net_takes_over_if_it_is_better():
    race, _ = race_of({"proposal 1, allocated": (0.5, 0.1)})
    searched, _ = select(race, [acatool.load("resnet")]).finalists
    assert searched.genotype.allocation == "direct"
    assert searched.shape.channels > race.candidates["proposal 1"].shape.channels


@pytest.mark.parametrize(
    ("searched", "residual", "chosen"),
    [
        ((0.8, 2), (0.7, 1), "searched"),
        ((0.7, 1), (0.8, 2), "resnet"),
        ((0.8, 2), (0.8, 1), "resnet"),
        ((0, None), (0, 5), "resnet"),
    ],
)
def test_the_more_accurate_finalist_is_chosen(searched, residual, chosen):
    race, _ = race_of({"proposal": searched, "resnet": residual})
    selected = select(race, CELLS[:1]).chosen
    assert selected.family == chosen
    assert ("tie" in race.outcomes[selected.name]) == (searched[0] == residual[0])


@pytest.mark.parametrize(("lead", "stem"), [(0.02, 2), (0.04, 4)])
def test_a_coarser_stem_must_lead_by_three_points(lead, stem):
    race, _ = race_of(
        {"resnet, 2 cells, stem 4": (0.7 + lead, 2), "resnet, 2 cells, stem 2": (0.7, 2)}
        | {f"resnet, 6 cells, stem {stem}": (0.1, 1)}
    )
    shape = stages.race_baseline(race, stages.choose_frames(FREE, SHAPE), RUNGS).shape
    assert (shape.stem, shape.cells) == (stem, 6)
    assert "its stem" in race.outcomes[f"resnet, 2 cells, stem {6 - stem}"]


def test_a_margin_of_the_latency_and_of_the_size_is_left_spare():
    genotype = acatool.load("resnet")
    exact = false_clock(make_plan(genotype, SHAPE))
    for option, just, enough in [
        ("max_latency", exact.latency_ms / 0.97, exact.latency_ms / 0.959),
        ("max_size", exact.file_bytes + 2000, exact.file_bytes + 2048),
    ]:
        tight, loose = (race_of({}, **{option: most})[0].fitter for most in (just, enough))
        assert tight.widest(genotype, SHAPE).shape.channels < SHAPE.channels
        assert loose.widest(genotype, SHAPE).shape.channels >= SHAPE.channels


def test_what_is_known_is_not_measured_again():
    race, _ = race_of({"proposal 2": (0.9, 1)})
    first = select(race)
    broken = replace(race.fitter, profiler=None, _known={})
    assert select(Race(broken, None, race.candidates)) == first


@pytest.mark.parametrize(
    ("epochs", "steps", "rungs"), [(20, 500, (2, 6)), (20, 25, (4, 6)), (10, 3, (10, 10))]
)
def test_a_rung_has_a_hundred_steps_unless_the_whole_training_has_fewer(epochs, steps, rungs):
    assert stages.plan_rungs(epochs, steps) == stages.Rungs(*rungs)


def test_what_the_user_fixed_stays_fixed():
    options = FREE.with_shape({"stem": 2, "cells": 3, "channels": 32})
    assert stages.choose_frames(options, SHAPE) == stages.Frames(SHAPE, (2,), (3,))
    budget = read_budget({"max_macs": "1G"})
    assert stages.make_fitter(options, budget, SHAPE, false_clock).most_channels == 32
