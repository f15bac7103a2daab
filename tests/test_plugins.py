"""A user's own code: a change to it is noticed, and what cannot work is said before any work."""

import shlex
from pathlib import Path

import pytest
import torch
from torch import nn

import acatool
from acatool.nets.cells.custom import OWN_OPERATIONS
from acatool.plan.layers import Size
from acatool.reports.summary import command
from acatool.store.migration import read_run
from tests.helpers import BRIEF, cell, forget_registrations, history

OWN = acatool.Genotype(cell("own:0 own:1"), cell("own:0 own:1"))
PLUGIN = """
import acatool
from torch import nn

def leaky(width, stride):  # COMMENT
    return nn.Sequential(nn.LeakyReLU(0.1), nn.Conv2d(width, width, 1, stride), nn.Dropout(0.2))

def helper(searched):
    return searched.strengths() ** 2

def select(searched):
    "COMMENT"
    return searched.derive(helper(searched))

acatool.register_operation("own", leaky)
acatool.register_method(
    "mine",
    settings={"space": "own,skip_connect", "nodes": 1, "momentum": 0.8},
    penalty=lambda alpha, progress: 0.5 * progress.epoch * alpha.logsumexp(-1).mean(),
    select=select,
)
"""
STUDY = """
methods = ["mine"]
seeds = [0]
limit = 20
search = {epochs = 1, channels = 4, cells = 3}
train = {epochs = 1, channels = 2, cells = 3}
"""
CHANGES = {
    ("LeakyReLU(0.1)", "LeakyReLU(0.11)"): "own has changed since, in its result in evaluation",
    ("Dropout(0.2)", "Dropout(0.3)"): "own has changed since, in its result in training",
    ("0.5 * progress", "0.6 * progress"): "mine has changed since, in its penalty",
    ("** 2", "** 3"): "mine has changed since, in its select",
    ('"momentum": 0.8', '"momentum": 0.7'): "mine has changed since, in its settings",
}


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.slow
def test_a_changed_plugin_is_named_and_a_changed_comment_is_not(cli):
    Path("mine.py").write_text(PLUGIN)
    Path("study.toml").write_text(STUDY)
    assert cli("study study.toml --plugin mine.py --out out").code == 0
    forget_registrations()
    again = [*shlex.split(command(read_run(Path("out"))))[3:], "--out out --resume"]
    assert str(Path("mine.py").resolve()) in again
    model = next(Path("out/trials").glob("random*/*/train-*"))
    before = files_in("out")
    for change, cause in CHANGES.items():
        Path("mine.py").write_text(PLUGIN.replace(*change))
        assert cause in " ".join(cli("study study.toml", *again).err.split())
    assert files_in("out") == before
    Path("mine.py").write_text(PLUGIN.replace("COMMENT", "other words"))
    assert "0 to run" in cli("study study.toml", *again).err
    assert cli("eval", model, "--plugin mine.py").code == 0


def leaky(slope, dropout=0):
    return lambda width, stride: nn.Sequential(
        nn.LeakyReLU(slope), nn.Conv2d(width, width, 1, stride), nn.Dropout(dropout)
    )


def test_a_model_and_a_search_open_only_with_what_they_computed(small_data):
    acatool.register_operation("own", leaky(0.1))
    options = BRIEF | {"data": small_data}
    trained = acatool.train(OWN, **options)
    found = acatool.run_search("darts", space="own,none", settings={"nodes": 1}, **options)
    acatool.register_operation("own", leaky(0.1, dropout=0.5))
    assert acatool.evaluate(trained.folder).loss == trained.test_loss
    acatool.register_operation("own", leaky(0.2))
    for use in (
        lambda: acatool.evaluate(trained.folder),
        lambda: acatool.train(OWN, **options, out=trained.folder, resume=True),
        lambda: acatool.load_search(found.folder),
    ):
        with pytest.raises(acatool.UserError, match="own has changed"):
            use()


class Own(nn.Module):
    def __init__(self, width, stride):
        super().__init__()
        self.shrink = nn.MaxPool2d(1, stride)


class Shuffled(Own):
    def __init__(self, width, stride):
        super().__init__(width, stride)
        self.order = torch.randperm(width)

    def forward(self, x):
        return self.shrink(x)[:, self.order]


class Attention(Own):
    def __init__(self, width, stride):
        super().__init__(width, stride)
        self.attend = nn.MultiheadAttention(width, 2, batch_first=True)

    def forward(self, x):
        x = self.shrink(x)
        tokens = x.flatten(2).transpose(1, 2)
        mixed, _ = self.attend(tokens, tokens, tokens, need_weights=False)
        return mixed.transpose(1, 2).reshape(x.shape)


class Spectral(Own):
    def forward(self, x):
        return torch.fft.fft2(self.shrink(x)).abs()


def test_unsaved_random_state_is_warned_of_and_refused_before_a_training(small_data, capsys):
    acatool.register_operation("own", Shuffled)
    assert "state dict does not hold" in " ".join(capsys.readouterr().err.split())
    with pytest.raises(acatool.UserError, match="state dict does not hold"):
        acatool.train(OWN, **BRIEF, data=small_data)
    assert not Path("runs").exists()


def test_tied_weights_are_saved(small_data):
    def twice(width, stride):
        conv = nn.Conv2d(width, width, 1)
        return nn.Sequential(nn.MaxPool2d(1, stride), conv, nn.ReLU(), conv)

    acatool.register_operation("own", twice)
    trained = acatool.train(OWN, **BRIEF, data=small_data)
    assert acatool.evaluate(trained.folder).loss == trained.test_loss


def test_attention_is_counted_and_exported():
    acatool.register_operation("own", Attention)
    tokens, width = 64, 8
    cost = OWN_OPERATIONS["own"].cost(Size(width, 8, 8), 1)
    assert cost.macs == 4 * tokens * width**2 + 2 * tokens**2 * width
    assert acatool.export(OWN, channels=4, cells=3, input="3x8x8").max_error < 1e-3


def test_what_cannot_be_exported_is_said_first(small_data, capfd):
    acatool.register_operation("own", Spectral)
    options = BRIEF | {"data": small_data}
    with pytest.raises(acatool.UserError, match="cannot export the operation own"):
        acatool.run(**options, space="own,sep_conv_3x3")
    assert not Path("runs").exists()
    acatool.train(OWN, **options)
    out, err = capfd.readouterr()
    assert not out
    assert " ".join(err.split()).index("not exported") < " ".join(err.split()).index("epoch 1/1")


def test_strengths_follow_the_mix_and_an_idle_hook_changes_nothing(tiny):
    acatool.register_method("gated", settings={"nodes": 1}, mix=lambda alpha, _: alpha.sigmoid())
    acatool.register_method("idle", "gated", prune=lambda searched: None)
    gated, idle = (acatool.run_search(name, **tiny) for name in ("gated", "idle"))
    gates = acatool.load_search(gated.folder).alpha.sigmoid().flatten().tolist()
    for folder in (gated.folder, idle.folder):
        strengths = torch.tensor(list(history(folder)[-1]["strengths"].values()))
        assert strengths.flatten().tolist() == pytest.approx(gates, abs=1e-4)
    assert min(edge.strength for _, edge in gated.genotype.normal.edges()) > 0.4


@pytest.mark.parametrize(
    ("mix", "epochs"),
    [
        (lambda alpha, _: alpha.sigmoid(), 1),
        (lambda alpha, progress: (alpha * (1 + (progress.epoch > 5))).softmax(-1), 7),
    ],
    ids=["gates", "sharper late"],
)
def test_what_needs_the_mix_of_a_missing_method_is_refused(mix, epochs, tiny):
    acatool.register_method("mine", settings={"nodes": 1, "space": "s3"}, mix=mix)
    folder = acatool.run_search("mine", **tiny | {"epochs": epochs, "limit": 16}).folder
    whole, pixels = acatool.load_search(folder), torch.rand(2, 3, 8, 8)
    weights, logits, genotype = whole.weights(), whole.logits(pixels), whole.derive()
    forget_registrations()
    bare = acatool.load_search(folder)
    for use in (bare.weights, bare.strengths, bare.derive, lambda: bare.logits(pixels)):
        with pytest.raises(acatool.UserError, match="register_method"):
            use()
    assert torch.equal(bare.alpha, whole.alpha)
    assert torch.equal(bare.logits(pixels, weights), logits)
    assert bare.derive(weights) == genotype
