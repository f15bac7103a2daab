"""Time limits, on a false clock that only training steps move."""

import json
import shlex
import sys
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import onnx
import pytest
import torch

import acatool
from acatool.budget.planning import trial_epochs
from acatool.budget.shapes import (
    Costed,
    best_at_each_cost,
    image_sizes,
    largest_that_trains_in_time,
    penalty,
    shapes_within,
)
from acatool.config.budget import NO_BUDGET, BudgetOptions, Footprint, budgets_in
from acatool.config.merge import parse_options
from acatool.config.presets import TRAINING_RECIPES, for_length
from acatool.config.time_limit import TimeLimit, start_clock
from acatool.data.stores import Resident
from acatool.deploy import latency, runtime
from acatool.deploy.graph import cost_of_file
from acatool.deploy.latency import latency_of, time_by_command
from acatool.plan.layers import Size
from acatool.plan.network import make_plan
from acatool.plan.shape import make_shape
from acatool.reports.summary import command
from acatool.store.migration import read_run
from acatool.training import timing
from acatool.training.optimiser import WeightAverage
from acatool.training.step import ClassifierStep
from tests import standin
from tests.helpers import ROOT, budget_of, fill, history

SMALL = {"batch_size": 8, "device": "cpu"}
NET = SMALL | {"layout": "compact", "channels": 4, "cells": 1}


class Machine:
    """A step of eight images takes a second, until a test says otherwise."""

    def __init__(self):
        self.now, self.steps, self.slows_at, self.stops_at = 0, 0, None, None

    def step(self):
        self.steps += 1
        if self.steps == self.stops_at:
            raise KeyboardInterrupt
        self.now += 3 if self.slows_at and self.steps > self.slows_at else 1

    def limit(self, seconds):
        return TimeLimit(seconds, self.now, lambda: self.now)


@pytest.fixture
def machine(monkeypatch):
    machine, step = Machine(), ClassifierStep.__call__
    monkeypatch.setattr(
        ClassifierStep, "__call__", lambda *given: (machine.step(), step(*given))[1]
    )
    for module in ("train", "planning", "shaping"):
        monkeypatch.setattr(f"acatool.jobs.{module}.seconds_per_image", lambda *_: 1 / 8)

    def made_up(self, plan):
        return Footprint(plan.cost.parameters, plan.cost.macs, 0.1 + plan.cost.macs / 1e6, 1000)

    monkeypatch.setattr(latency.Stopwatch, "burst", lambda _: 0.125)
    monkeypatch.setattr(latency.Profiler, "__call__", made_up)
    return machine


@pytest.mark.parametrize(("epochs", "left"), [(3, " 12 s left"), (1000, " 58 s left")])
def test_the_time_left_is_that_of_the_nearer_end(machine, small_data, capsys, epochs, left):
    options = NET | {"data": small_data, "settings": {"calibrate": False}}
    acatool.train("resnet", max_time=machine.limit(70), epochs=epochs, **options)
    (first,) = (line for line in capsys.readouterr().err.splitlines() if "epoch 1 " in line)
    assert left in first


@pytest.mark.parametrize(
    ("text", "seconds"), [("10min", 600), ("90s", 90), ("1h30min", 5400), ("2.5 M", 150), (45, 45)]
)
def test_times_as_people_type_them(text, seconds):
    assert start_clock(text).seconds == seconds


@pytest.mark.parametrize("text", ["", "soon", "10ms", "-5s", "1h30", "1e9s", "99999h"])
def test_other_times_are_refused(text):
    with pytest.raises(acatool.UserError, match="--max-time"):
        start_clock(text)


@pytest.mark.parametrize("slows_at", [None, 10])
def test_a_training_ends_its_schedule_on_time(machine, small_data, slows_at):
    machine.slows_at = slows_at
    trained = acatool.train("resnet", data=small_data, max_time=machine.limit(60), **NET)
    finishing = 0.5 + (0.4 * 48 + 21) / 8
    assert 60 - finishing <= machine.now <= 60 - finishing + 3
    last = history(trained.folder)[-1]
    assert last["progress"] == 1
    assert last["learning_rate"] < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_gpu_100_times_as_fast_as_the_cpu_ends_on_time(precision, small_data, monkeypatch):
    """Only training steps and onnxruntime's runs move the clock, each by its multiply-adds."""
    machine, cpu_rate = Machine(), 1e6  # multiply-adds a second
    step, load = ClassifierStep.schedule, runtime._load

    def training_seconds(architecture, *_):
        return max(3 * architecture.cost.macs / (100 * cpu_rate), 1)

    def timed_step(own, position):
        machine.now += 8 * training_seconds(own.net.architecture)
        step(own, position)

    def timed_session(model, *others):
        content = model if isinstance(model, bytes) else model.read_bytes()
        macs, session = cost_of_file(onnx.load_from_string(content)).macs, load(model, *others)

        def run(_, feed):
            machine.now += len(next(iter(feed.values()))) * macs / cpu_rate
            return type(session).run(session, None, feed)

        def run_bound(_):
            machine.now += macs / cpu_rate

        session.run, session.run_with_iobinding = run, run_bound
        return session

    monkeypatch.setattr(ClassifierStep, "schedule", timed_step)
    monkeypatch.setattr(runtime, "_load", timed_session)
    monkeypatch.setattr(runtime, "time", SimpleNamespace(perf_counter=lambda: machine.now))
    monkeypatch.setattr("acatool.jobs.shaping.seconds_per_image", training_seconds)
    monkeypatch.setattr("acatool.budget.planning.slowest_training", lambda *_: 1)
    options = {"batch_size": 8, "settings": {"cuda_graph": False}, "export_precision": precision}
    with standin.install(monkeypatch):
        outcome = acatool.run(
            data=small_data, max_time=machine.limit(600), max_params="10M", **options
        )
    assert 0.7 * 600 < machine.now <= 600
    assert not any("--max-time" in each for each in outcome.missed_limits)


def test_the_plan_counts_the_time_that_the_real_images_take(machine, small_data, monkeypatch):
    options = NET | {"data": small_data, "max_time": machine.limit(100)}
    resident = acatool.plan_time("resnet", **options).nets[0].epochs
    fetch = Resident.fetch

    def slowly(*given, **named):
        for images in fetch(*given, **named):
            machine.steps += len(images) / 8  # as long again as their step
            yield images

    monkeypatch.setattr(Resident, "fetch", slowly)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: machine.steps))
    assert acatool.plan_time("resnet", **options).nets[0].epochs == pytest.approx(
        resident / 2, abs=1
    )


def test_time_in_which_a_run_stood_still_is_not_counted(machine, small_data, monkeypatch):
    step = machine.step

    def stopped_once():
        step()
        machine.now += 100 * (machine.steps == 9)

    monkeypatch.setattr(machine, "step", stopped_once)
    trained = acatool.train("resnet", data=small_data, max_time=machine.limit(60), **NET)
    assert (machine.steps, trained.missed_limits) == (55, [])


def test_a_run_that_is_late_says_so_and_counts_its_report(machine, small_data, monkeypatch):
    monkeypatch.setattr(
        "acatool.jobs.run.report", lambda *_, **__: [machine.step() for _ in range(20)]
    )
    outcome = acatool.run(data=small_data, max_time=machine.limit(60), **NET)
    assert outcome.seconds == machine.now > 66
    assert "--max-time is 1min" in outcome.missed_limits[0]
    assert (outcome.folder / "model.onnx").exists()


def test_budgets_that_give_one_net_train_it_once(machine, small_data):
    outcome = acatool.run(data=small_data, max_latency="50ms,90ms", epochs=2, **NET)
    lower, main = (Path(each.path).read_bytes() for each in outcome.ladder)
    assert (machine.steps, lower == main) == (12, True)
    assert [each.budget for each in outcome.ladder] == [50, 90]


def test_a_slow_command_is_refused_after_one_measurement(machine, small_data, monkeypatch):
    monkeypatch.setattr("acatool.budget.fitting.time", Mock(monotonic=count(step=9).__next__))
    options = NET | {"data": small_data, "max_latency": 1, "measure_with": "slow"}
    with pytest.raises(acatool.UserError, match="--measure-with takes 9 seconds"):
        acatool.run(max_time=machine.limit(60), **options)


def test_files_that_cannot_be_read_in_time_are_refused_early(monkeypatch):
    fill("photos", 40)
    ticks = count()
    monkeypatch.setattr("acatool.data.listings.time", Mock(monotonic=ticks.__next__))
    with pytest.raises(acatool.UserError, match="takes about 80 seconds"):
        acatool.run(data="photos", max_time=60)
    assert next(ticks) < 5


def test_a_resumed_training_goes_on_with_the_time_that_is_left(machine, small_data):
    options = NET | {"data": small_data, "out": "cut"}
    machine.stops_at = 20
    with pytest.raises(KeyboardInterrupt):
        acatool.train("resnet", max_time=machine.limit(60), **options)
    machine.now, machine.steps, machine.stops_at = 10_000, 0, None
    with pytest.raises(acatool.UserError, match="max_time=60"):
        acatool.train("resnet", max_time=machine.limit(90), resume=True, **options)
    acatool.train("resnet", max_time=machine.limit(60), resume=True, **options)
    assert machine.steps == 55 - 18  # three whole epochs were kept


def test_epochs_are_the_most_that_a_time_limit_takes(machine, small_data):
    acatool.train("resnet", data=small_data, max_time=machine.limit(600), epochs=3, **NET)
    assert machine.steps == 18


@pytest.mark.parametrize("genotype", ["resnet", None])
@pytest.mark.parametrize("epochs", [-1, 0])
def test_too_few_epochs_are_refused_under_a_time_limit(small_data, genotype, epochs):
    with pytest.raises(acatool.UserError, match="epochs must"):
        acatool.plan_time(genotype, data=small_data, max_time="10min", epochs=epochs, **NET)


@pytest.mark.parametrize("genotype", ["resnet", None])
def test_too_short_a_time_is_refused_with_one_that_does(machine, small_data, genotype):
    options = NET | {"data": small_data, "out": "none"}
    with pytest.raises(acatool.UserError, match="least that would do") as refusal:
        acatool.plan_time(genotype, max_time=machine.limit(20), **options)
    enough = start_clock(str(refusal.value).split()[-1].rstrip(".")).seconds
    plan = acatool.plan_time(genotype, max_time=machine.limit(enough), **options)
    assert sum(seconds for seconds, _ in plan.steps()) == pytest.approx(enough)
    assert enough < 70
    assert not machine.steps
    assert not Path("none").exists()


@pytest.mark.slow
def test_a_short_run_skips_the_search_and_delivers_a_file_for_each_budget(
    machine, monkeypatch, cli
):
    fill("photos", 48, size=(48, 72, 3))
    monkeypatch.setattr("acatool.budget.planning.slowest_training", lambda *_: 1)
    options = SMALL | {"data": "photos", "max_latency": "6ms,1.2ms", "out": "run"}
    outcome = acatool.run(**options, max_time=machine.limit(120))
    assert (outcome.chosen, outcome.searched, outcome.within_budget) == ("resnet", None, True)
    assert not Path("run/search").exists()
    assert 95 < machine.now < 120
    assert [each.budget for each in outcome.ladder] == [1.2, 6]
    sizes = []
    for each in outcome.ladder:
        assert acatool.inspect(each.path).macs / 1e6 + 0.1 <= each.budget
        assert acatool.evaluate(each.path).accuracy == each.test_accuracy
        sizes.append(onnx.load(each.path).graph.input[0].type.tensor_type.shape.dim[3].dim_value)
    assert sizes[0] < sizes[1] <= 72
    page = Path("run/report.html").read_text()
    assert "--compare" in page
    assert "ladder/1.2ms/model.onnx" in page
    steps, again = machine.steps, shlex.split(command(read_run(outcome.folder)))[1:]
    resumed = cli(*again, "--device cpu --resume --json --out run").json
    assert (machine.steps, resumed["test_loss"]) == (steps, outcome.test_loss)
    assert [each["path"] for each in resumed["ladder"]] == [each.path for each in outcome.ladder]


@pytest.mark.slow
@pytest.mark.parametrize("compare", [True, None])
def test_the_second_finalist_is_trained_only_for_those_who_ask(machine, small_data, compare):
    settings = {"candidates": 1, "search.channels": 4, "search.epochs": 1}
    options = SMALL | {"data": small_data, "epochs": 2, "settings": settings, "max_macs": "100k"}
    outcome = acatool.run(**options, max_time=machine.limit(600), compare=compare)
    tested = [each for each in (outcome.searched, *outcome.baselines) if each.folder]
    assert len(tested) == (2 if compare else 1)
    assert outcome.chosen in [each.name for each in tested]
    assert json.loads((outcome.folder / "result.json").read_text())["plan"]["candidates"] == 1


@pytest.mark.slow
def test_a_ladder_without_a_time_limit_shares_one_search(machine, small_data):
    settings = {"candidates": 1, "search.channels": 4}
    outcome = acatool.run(
        **SMALL, data=small_data, epochs=1, settings=settings, max_latency=[0.6, 1.5]
    )
    assert len(list(outcome.folder.glob("**/candidates.json"))) == 1
    macs = [acatool.inspect(each.path).macs for each in outcome.ladder]
    assert macs[0] <= 500_000 < macs[1] <= 1_400_000


@pytest.mark.parametrize(
    ("options", "searches"),
    [
        ({"epochs": 20, "settings": {"momentum": 0.5, "train.epochs": 9}}, False),
        ({"epochs": 20, "search_epochs": 3}, True),
        ({"settings": {"search.channels": 4}}, True),
        ({"method": "darts"}, True),
    ],
)
def test_only_what_is_given_for_the_search_alone_asks_for_one(machine, tiny, options, searches):
    plan = acatool.plan_time(data=tiny["data"], max_time=machine.limit(500), **NET, **options)
    assert bool(plan.candidates) == searches


def test_an_interrupted_search_has_used_its_time(machine, small_data, monkeypatch):
    def interrupted(*_, **__):
        machine.now += 100
        raise KeyboardInterrupt

    monkeypatch.setattr("acatool.jobs.run.search_stage", interrupted)
    with pytest.raises(KeyboardInterrupt):
        acatool.run("chain", data=small_data, max_time=machine.limit(500), out="cut", **NET)
    assert json.loads(Path("cut/plan.json").read_text())["seconds_spent"] == 100


def test_fewer_epochs_never_need_more_time(machine, small_data):
    plan = acatool.plan_time("resnet", data=small_data, max_time=machine.limit(20), epochs=2, **NET)
    assert plan.nets[0].epochs == 2


def test_the_estimate_writes_nothing(machine, small_data, cli):
    assert "The plan for 0:10:00" in cli("run --max-time 10min --estimate --data", small_data).out
    assert cli("train resnet --max-time 10min --estimate --json --data", small_data).json["nets"]
    assert "--max-time" in cli("run --estimate").err
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("most_ms", "slowest", "expected"),
    [(40, 99, 40), (99, 25, 25), (3, 99, 3), (0, 9, None), (99, 0.1, 1)],
)
def test_the_shape_is_the_largest_that_fits_and_trains_fast_enough(most_ms, slowest, expected):
    nets, timed = [Costed(number, number * 1e6) for number in range(1, 100)], []

    def timer(number):
        timed.append(number)
        return number

    best = largest_that_trains_in_time(nets, lambda number: number <= most_ms, timer, slowest)
    assert (best and best.shape) == expected
    assert max(timed) <= max(5, slowest)


def test_the_shapes_equal_a_brute_force():
    resnet, fixed = acatool.load("resnet"), {"layout": "compact", "cells": 3, "channels": 24}
    frames = shapes_within(NO_BUDGET, [Size(3, 32, 32), Size(3, 64, 64)], 10, fixed)
    best = best_at_each_cost(resnet, frames, NO_BUDGET)
    shapes = [
        make_shape(frame.to_dict(), {"channels": c, "stem": frame.stem})
        for frame in frames
        for c in range(1, 25)
    ]
    costs = {shape: make_plan(resnet, shape).cost.macs for shape in shapes}
    for most in (4e6, 1e7, 3e7):
        chosen = [each for each in best if each.macs <= most][-1].shape
        assert penalty(chosen) == min(penalty(each) for each in shapes if costs[each] <= most)


def test_small_images_get_no_stem_of_four_at_a_usual_cost():
    shapes = shapes_within(NO_BUDGET, [Size(3, 32, 32)], 10, {"layout": "compact"})
    best = best_at_each_cost(acatool.load("resnet"), shapes, NO_BUDGET)
    assert max(each.shape.stem for each in best if 8e6 < each.macs < 6e7) == 2


def test_no_image_is_enlarged_or_much_cropped():
    assert image_sizes(Size(1, 8, 8)) == [Size(1, 8, 8)]
    for size in image_sizes(Size(3, 384, 512)):
        assert size.width / size.height == pytest.approx(4 / 3, rel=0.26)
        assert size.height * size.width < 240**2


def test_what_the_user_fixed_stays_fixed():
    fixed = {"layout": "compact", "cells": 4, "stem": 2, "channels": 20, "align": 4}
    (shape,) = shapes_within(NO_BUDGET, [Size(3, 32, 32)], 10, fixed)
    assert shape.to_dict().items() >= fixed.items()


@pytest.mark.parametrize(
    ("seconds", "search_seconds", "searches"),
    [(500, 1, False), (1000, 10, True), (4000, 1500, False), (700, 60, False)],
)
def test_a_search_takes_only_time_that_the_training_can_spare(
    machine, small_data, monkeypatch, seconds, search_seconds, searches
):
    """An epoch takes six seconds here, so a hundred need 600."""
    monkeypatch.setattr("acatool.jobs.planning.seconds_per_epoch", lambda *_: search_seconds)
    monkeypatch.setattr("acatool.jobs.planning.first_stage_epochs", lambda _: 1)
    monkeypatch.setattr("acatool.budget.planning.LEAST_TRIAL_STEPS", 1)
    plan = acatool.plan_time(data=small_data, max_time=machine.limit(seconds), **NET)
    assert bool(plan.candidates) == searches
    assert sum(seconds for seconds, _ in plan.steps()) == pytest.approx(seconds)


@pytest.mark.parametrize(
    ("images", "epochs", "trial"), [(64_000, 10, 3), (640, 20, 10), (64, 5, 5)]
)
def test_a_trial_has_a_hundred_steps_unless_the_whole_training_has_fewer(images, epochs, trial):
    assert trial_epochs(images, 64, epochs) == trial


def test_a_ladder_is_not_a_thousands_separator():
    ladder = budgets_in(parse_options(BudgetOptions, {"max_latency": "1,500us, 0.3ms,1ms"}))
    assert [each.limits["latency_ms"] for each in ladder] == [0.3, 1, 1.5]
    with pytest.raises(acatool.UserError, match="only `run`"):
        budget_of({"max_latency": "1ms,2ms"})


def test_a_busy_moment_hardly_moves_a_latency():
    assert latency_of([1.0] * 40 + [3.0] * 60) == (1, 1, 3)


def python(code):
    return shlex.join([sys.executable, "-c", code])


def test_a_command_times_the_file():
    by_size = python("import os, sys; print('warming'); print(os.path.getsize(sys.argv[1]) / 1e5)")
    found = acatool.fit("resnet", layout="compact", align=16, max_latency=2, measure_with=by_size)
    assert found.latency_ms == found.file_bytes / 1e5 <= 2


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (python("import sys; sys.exit('no board')"), "(?s)status 1.*no board"),
        (python("print('nan')"), "(?s)last line.*nan"),
        ("echo 1 > stolen; echo", "last line"),
        ("no-such-program", "cannot be started"),
    ],
)
def test_a_command_that_fails_is_named_with_its_output(given, cause):
    with pytest.raises(acatool.UserError, match=cause):
        time_by_command(given, b"")
    assert not Path("stolen").exists()


def test_a_command_that_hangs_is_ended(monkeypatch):
    monkeypatch.setattr("acatool.deploy.latency.COMMAND_SECONDS", 0.1)
    with pytest.raises(acatool.UserError, match="did not end"):
        time_by_command(python("import time; time.sleep(60)"), b"")


@pytest.mark.slow
def test_the_example_script(whole_run):
    script = shlex.join([sys.executable, str(ROOT / "examples/measure.py")])
    assert time_by_command(script, (whole_run.folder / "model.onnx").read_bytes()) > 0


def test_the_average_of_the_weights_is_torchs():
    net = torch.nn.Linear(2, 2)
    update = torch.optim.swa_utils.get_ema_multi_avg_fn(torch.tensor(-0.1 / 0.3).exp().item())
    theirs = torch.optim.swa_utils.AveragedModel(net, multi_avg_fn=update)
    theirs.update_parameters(net)
    ours = WeightAverage(list(net.parameters()), 0.3)
    for step in range(1, 11):
        torch.nn.init.normal_(net.weight)
        theirs.update_parameters(net)
        ours.advance(step / 10)
    ours.take()
    torch.testing.assert_close(net.weight, theirs.module.weight)


def test_the_recipe_follows_the_length_of_the_run_and_the_size_of_the_data():
    modern = TRAINING_RECIPES["cifar"]["modern"]
    short, often, long = (
        for_length(modern, *each) for each in ((10, 640), (40, 640), (10, 76_800))
    )
    assert short == modern
    assert (often.crop_padding, often.warp, often.learning_rate) == (4, 0.5, 0.1)
    assert (long.warp, long.learning_rate, long.muon_weight_decay) == (0, 0.05, 0.025)
