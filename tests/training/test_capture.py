"""A tape stands in for the CUDA graph on a CPU. Like one, it fixes every argument and address."""

import pytest

import acatool
from acatool.training.capture import Replayed
from tests.helpers import history, same, state_of
from tests.standin import Tape


class Forgetful(Tape):
    def replay(self):
        self.calls = [call for call in self.calls if "sgd" not in str(call[0])]
        super().replay()


class Idle(Tape):
    """Keeps the momentum and the running statistics right, and leaves the weights as they were."""

    def replay(self):
        [weights] = [args[0] for op, args, *_ in self.calls if "sgd" in str(op)]
        before = [weight.detach().clone() for weight in weights]
        super().replay()
        for weight, value in zip(weights, before, strict=True):
            weight.data.copy_(value)


class Broken(Tape):
    def __torch_dispatch__(self, op, *rest):
        if "sgd" in str(op):
            raise RuntimeError("operation not permitted when stream is capturing")
        return super().__torch_dispatch__(op, *rest)


JOBS = {
    "aca": lambda **o: acatool.run_search("aca", **o, settings={"nodes": 2}),
    "p-darts": lambda **o: acatool.run_search(
        "p-darts",
        **o | {"batch_size": 4},
        settings={
            "nodes": 1,
            "prune_to": "5",
            "added_cells": 0,
            "skip_dropout": 0.3,
            "weights_only_epochs": 1,
        },
    ),
    "muon": lambda **o: acatool.run_search(
        "aca", **o | {"recipe": "modern"}, settings={"nodes": 2}
    ),
    "lambda": lambda **o: acatool.run_search("lambda-darts", space="nb201", **o),
    "drnas": lambda **o: acatool.run_search("drnas", **o, settings={"nodes": 1}),
    "sdarts": lambda **o: acatool.run_search("sdarts", **o, settings={"nodes": 1}),
    "gdas": lambda **o: acatool.run_search("gdas", **o, settings={"nodes": 1, "sparse": False}),
    "train": lambda **o: acatool.train(acatool.sample(nodes=2), **o, settings={"drop_path": 0.5}),
}


@pytest.fixture
def both_ways(tiny, monkeypatch):
    # GPUs run torch's own layers.
    monkeypatch.setattr("acatool.kernels.compiler.kernels_for", lambda _: None)

    tiny["channels"] = 8  # one searched channel has no clear layout, which changes rounding

    def run(job, tape):
        eager = JOBS[job](**tiny).folder
        monkeypatch.setattr("acatool.training.loop.launcher", lambda step, _: Replayed(step, tape))
        return state_of(eager), state_of(JOBS[job](**tiny).folder)

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "variants"), [("aca", 1), ("p-darts", 4), ("muon", 1), ("lambda", 1), ("train", 1)]
)
def test_replaying_equals_stepping(both_ways, job, variants):
    assert same(*both_ways(job, tape := Tape()))
    assert tape.replays > tape.recordings == variants


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "tape", "cause"),
    [("aca", Forgetful, "differs"), ("train", Idle, "differs"), ("aca", Broken, "not permitted")],
)
def test_a_bad_graph_is_dropped_with_a_notice_and_no_harm(both_ways, job, tape, cause, capsys):
    assert same(*both_ways(job, tape()))
    assert cause in " ".join(capsys.readouterr().err.split())


@pytest.mark.cuda
@pytest.mark.parametrize("job", JOBS)
def test_a_real_graph_is_accepted_and_learns_alike(tiny, job, capsys, monkeypatch):
    replayed = history(JOBS[job](**tiny | {"device": "cuda"}).folder)
    assert "without a CUDA graph" not in capsys.readouterr().err
    monkeypatch.setattr("acatool.training.loop.launcher", lambda step, _: step)
    eager = history(JOBS[job](**tiny | {"device": "cuda"}).folder)
    assert replayed[-1]["train_loss"] == pytest.approx(eager[-1]["train_loss"], rel=0.1)
