import json
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import acatool
from acatool.training.descent import WeightDescent
from acatool.training.recipes import TRAINING_RECIPES, Recipe, customised
from acatool.training.scoring import torch_classifier
from tests.helpers import DEVICES, TINY_FLAGS, history, state_of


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
        descent = WeightDescent(net, Recipe(accumulate=pieces))
        descent.minimise(lambda piece: ((net(piece[0]) - piece[1]).square().mean(), {}), batch)
        return net.state_dict()

    torch.testing.assert_close(stepped(3), stepped(1))


def test_the_cosine_schedule_is_torchs():
    optimiser = torch.optim.SGD([torch.zeros(1)], 0.025)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 50, 0.001)
    for epoch in range(50):
        ours = Recipe(final_learning_rate=0.001).rate_at(epoch + 0.5)
        assert ours == pytest.approx(schedule.get_last_lr()[0])
        optimiser.step()
        schedule.step()


def test_rates_follow_the_batch_and_warm_ups_the_epochs():
    paper = TRAINING_RECIPES["imagenet"]["paper"]
    assert [paper.rate_at(epoch) for epoch in (0, 4)] == [0.1, 0.5]
    smaller = customised(paper, {"batch_size": 256, "epochs": 50})
    assert (smaller.learning_rate, smaller.warmup_epochs) == (0.125, 1)
    assert customised(paper, {"batch_size": 256, "learning_rate": 0.3}).learning_rate == 0.3


def test_nan_stops_the_run_and_keeps_the_last_good_state(tiny):
    with pytest.raises(acatool.UserError, match="NaN"):
        acatool.train("darts_v1", **tiny, settings={"learning_rate": 1e30}, out="run")
    assert all(tensor.isfinite().all() for tensor in state_of("run")["net"].values())


def test_running_out_of_memory_names_the_cure(tiny, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(WeightDescent, "minimise", exhausted)
    with pytest.raises(acatool.UserError, match=r"batch size 8.*--batch-size"):
        acatool.run_search(**tiny)


def test_evaluation_takes_no_gradients():
    logits = torch_classifier(torch.nn.Linear(2, 2), torch.device("cpu"))(torch.ones(1, 2))
    assert not logits.requires_grad


def test_the_limit_of_a_toml_file_counts_bytes(cli):
    Path("long.toml").write_text("# " + "é" * 2**19, encoding="utf-8")
    answer = cli("search --config long.toml")
    assert answer.code == 2
    assert "1 MiB" in answer.err


def test_flags_win_over_a_toml_file(cli, small_data):
    text = 'method = "pc-darts"\r\nepochs = 1\rnodes = 1\nK = 4\r\nshuffle = false\r\n'
    Path("mine.toml").write_text(text, encoding="utf-8-sig")
    answer = cli(f"search {TINY_FLAGS} --data {small_data} --config mine.toml --set k=2 --out run")
    assert answer.code == 0, answer.err
    stored = json.loads(Path("run/settings.json").read_text())
    assert (stored["method"], stored["partial"], stored["shuffle"]) == ("pc-darts", 2, False)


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
