import json
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import acatool
from acatool.models.scoring import in_torch
from acatool.training.optimiser import WeightOptimiser
from acatool.training.recipe import Recipe
from tests.helpers import DEVICES, history, state_of


@pytest.mark.parametrize("device", DEVICES)
def test_a_net_learns_and_its_folder_is_whole(tiny, device):
    options = tiny | {"epochs": 8, "device": device, "tensorboard": True}
    trained = acatool.train(acatool.sample(nodes=2), **options)
    epochs = history(trained.folder)
    assert trained.test_accuracy > 0.9
    assert {"epoch", "seconds", "images", "train_loss", "train_accuracy"} <= epochs[0].keys()
    for name in ("settings.json", "genotype.json", "result.json"):
        assert json.loads((trained.folder / name).read_text())["version"] == 1
    logged = EventAccumulator(str(trained.folder / "tensorboard")).Reload().Scalars("train_loss")
    assert [each.value for each in logged] == pytest.approx([e["train_loss"] for e in epochs])


def test_accumulating_takes_the_same_step():
    batch = torch.randn(11, 4), torch.randn(11, 1)

    def stepped(pieces):
        torch.manual_seed(1)
        net = torch.nn.Linear(4, 1)
        optimiser = WeightOptimiser(net, Recipe(accumulate=pieces))
        optimiser.minimise(lambda piece: ((net(piece[0]) - piece[1]).square().mean(), {}), batch)
        return net.state_dict()

    torch.testing.assert_close(stepped(3), stepped(1))


def test_nan_stops_the_run_and_keeps_the_last_good_state(tiny):
    with pytest.raises(acatool.UserError, match="NaN"):
        acatool.train("darts_v1", **tiny, settings={"learning_rate": 1e30}, out="run")
    assert all(tensor.isfinite().all() for tensor in state_of("run")["net"].values())


def test_running_out_of_memory_names_the_cure(tiny, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(WeightOptimiser, "minimise", exhausted)
    with pytest.raises(acatool.UserError, match=r"batch size 8.*--batch-size"):
        acatool.run_search(**tiny)


def test_evaluation_takes_no_gradients():
    logits = in_torch(acatool.build("darts_v1", cells=3), torch.device("cpu"))(
        torch.ones(1, 3, 8, 8)
    )
    assert not logits.requires_grad


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("search --channels 6", "does not divide"),
        ("search --method dart", "darts"),
        ("search --set learning_rat=1", "learning_rate"),
        ("search --resume", "--out"),
        ("search --device cuda:99", "--device cpu"),
        ("run --method darts-s --channels 8", "fixed:8"),
        ("train darts_v2 --epochs 0", "epochs"),
    ],
)
def test_a_refusal_comes_before_any_work(cli, small_data, command, cause):
    answer = cli(command, "--data", small_data)
    assert answer.code == 2
    assert cause in " ".join(answer.err.split())
    assert not any(Path().iterdir())
