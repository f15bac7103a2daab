"""What is fitted and what is timed is the file that the user gets."""

import time
from pathlib import Path

import pytest

import acatool
from acatool.deploy import latency
from tests.helpers import SMALL_CELL, budget_of, counted_by_onnxruntime, job_of

SMALL = {"channels": 2, "cells": 1, "input": "3x8x8"}


@pytest.mark.parametrize(
    ("genotype", "most"), [(SMALL_CELL, 50_000), ("resnet", 20_000), ("resnet", 900_000)]
)
def test_a_default_export_at_the_fitted_width_keeps_the_count(genotype, most):
    shape = {"cells": 2, "input": "3x8x8"}
    fitted = acatool.fit(genotype, max_macs=most, **shape)
    net = acatool.build(genotype, channels=fitted.channels, **shape)
    for file in (acatool.export(genotype, channels=fitted.channels, **shape), acatool.export(net)):
        assert counted_by_onnxruntime(file.path)[1] <= most


def test_a_slow_file_is_not_timed_until_it_passes(monkeypatch):
    timings = iter([latency.Latency(5, 5, 5), latency.Latency(1, 1, 1)])
    monkeypatch.setattr(latency.Stopwatch, "latency", lambda _: next(timings))
    net = acatool.build(SMALL_CELL, **SMALL)
    budget = budget_of({"max_latency": "2ms"})
    found, _ = latency.measure_file(acatool.export(net).path, net.architecture, budget, "cpu")
    assert found.latency_ms == 5


def test_a_command_that_prints_for_ever_is_stopped():
    with pytest.raises(acatool.UserError, match="printed more than") as refusal:
        latency.time_by_command("yes", b"")
    assert len(str(refusal.value)) < 3000


def test_what_a_hanging_command_started_ends_with_it(monkeypatch):
    monkeypatch.setattr(latency, "COMMAND_SECONDS", 0.2)
    with pytest.raises(acatool.UserError, match="did not end"):
        latency.time_by_command("sh -c '(sleep 0.4; touch alive) & sleep 9'", b"")
    time.sleep(0.4)
    assert not Path("alive").exists()


def test_a_genotype_is_timed_on_the_provider_that_is_named():
    timed = acatool.bench(
        SMALL_CELL, providers=["cpu", "torch"], batch_sizes=[1], seconds=0, device="cpu", **SMALL
    )
    assert [each.provider for each in timed.results] == ["CPUExecutionProvider", "torch cpu"]


def test_a_training_at_a_named_width_gets_no_zero_channels_even_at_a_recipes_size():
    assert job_of({"recipe": "quick"}).shape.padded
    assert not job_of({"recipe": "quick", "channels": 16}).shape.padded
