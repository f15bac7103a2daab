"""NAS-Bench-201's cells as genotypes, their nets, and their table."""

import itertools
import json
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

import acatool
from acatool.genotype.benchmark import DATA_SETS, accuracies
from acatool.genotype.difference import classify
from acatool.genotype.diversity import count_nb201
from acatool.plan.benchmark import landmarks
from tests.helpers import BRIEF, counted_by_onnxruntime, finish, logits_of, start
from tests.nb201 import plain
from tests.nb201.plain import BEST, OF_EVERY_KIND, RESIDUAL

SKIPS = plain.string(["skip_connect"] * 6)


@pytest.mark.parametrize(
    ("cell", "parameters", "macs", "cifar10"),
    [
        (BEST, 1_073_466, 153_272_960, 94.37),
        (RESIDUAL, 559_386, 78_561_920, 93.91),
        (SKIPS, 73_306, 7_783_040, 54.30),
    ],
)
def test_sizes_and_accuracies_are_the_published_ones(cell, parameters, macs, cifar10, cli):
    found = cli("inspect --json", cell).json
    assert (found["parameters"], found["macs"]) == (parameters, macs)
    assert (found["benchmark"]["cifar10"], found["benchmark"]["cell"]) == (cifar10, cell)
    assert sum(weight.numel() for weight in acatool.build(cell).parameters()) == parameters
    assert any("collapsed" in each for each in found["warnings"]) == (cell == SKIPS)


def test_the_table_has_the_published_figures():
    assert [accuracies(name).max() for name in DATA_SETS] == [94.37, 73.51, 47.31]
    assert [round(accuracies(name).mean(), 2) for name in DATA_SETS] == [87.06, 61.41, 33.59]
    skips = acatool.inspect(SKIPS).benchmark
    assert (skips.cifar100, skips.imagenet16_120) == (15.61, 16.32)
    assert acatool.inspect(BEST).benchmark.rank == 1
    assert list(landmarks("cifar10").values())[1:] == [93.76, 93.91, 94.36, 94.37]


def test_inspect_needs_no_torch():
    code = (
        f"import sys, acatool; print(acatool.inspect({BEST!r}).benchmark, 'torch' in sys.modules)"
    )
    assert finish(start("-c", code)).endswith("False\n")


def test_the_net_equals_the_plain_one_and_its_file():
    ours = acatool.build(OF_EVERY_KIND, channels=3, cells=8).double()
    choices = [[name] for name in re.findall(r"(\w+)~", OF_EVERY_KIND)]
    theirs = plain.Net(choices, 3, 2).double()
    for own, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        other.data.copy_(own.data.normal_())
    pixels = torch.rand(4, 3, 8, 8, dtype=torch.float64)
    losses = [net(pixels).square().sum() for net in (ours, theirs)]
    torch.testing.assert_close(*losses)
    pairs = zip(losses, (ours, theirs), strict=True)
    torch.testing.assert_close(*(torch.autograd.grad(y, net.parameters()) for y, net in pairs))


@pytest.mark.parametrize("size", ["3x8x8", "1x7x9"])
@pytest.mark.parametrize("padded", [True, False])
def test_it_exports(size, padded):
    exported = acatool.export(OF_EVERY_KIND, channels=5, cells=5, input=size, padded=padded)
    assert exported.max_error < 1e-4
    assert padded or counted_by_onnxruntime(exported.path)[1] == exported.macs
    assert acatool.convert(exported.path, "nb201").text == f"{OF_EVERY_KIND}\n"


def test_it_trains_and_comes_back_from_a_users_loop(small_data):
    trained = acatool.train(BEST, **BRIEF, data=small_data)
    assert acatool.inspect(trained.folder).benchmark.rank == 1
    net, pixels = acatool.load_model(trained.folder), torch.rand(2, 3, 8, 8)
    found = logits_of(acatool.export(net).path, pixels)
    torch.testing.assert_close(found, net(pixels), atol=1e-4, rtol=1e-4)
    assert "NAS-Bench-201 cell: channels" in acatool.report(trained.folder).read_text()


def test_a_log_gives_its_last_cell_whatever_else_it_prints(cli):
    lines = [
        "arch-parameters :",
        "tensor([[0.2, 0.2, 0.2, 0.2, 0.2], [0.2, 0.2, 0.2, 0.2, 0.2]])",
        f"<<<--->>> The 001-050-th epoch : Structure(4 nodes with {SKIPS})",
        f"[2020-01-01] last-geno is {RESIDUAL.upper().replace('+', ' + ')}.",
    ]
    Path("a.log").write_text("\r\n".join(lines), encoding="utf-8-sig")
    assert cli("convert a.log --to nb201").out == f"{RESIDUAL}\n"
    assert acatool.load("a.log", pick=1) == acatool.load(SKIPS)
    assert cli("diversity a.log --json").json["population"]["distinct"] == 2


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"inspect {BEST.replace('nor_conv_1x1', 'sep_conv_3x3')}", "unknown NAS-Bench-201 op"),
        (f"inspect {BEST.replace('~2', '~1')}", "one edge from every earlier state"),
        ("convert darts_v2 --to nb201", "no NAS-Bench-201 cell"),
        ("inspect darts_v2 --layout nb201", "reads only the cell before it"),
        (f"render {BEST} --cell reduce", "reductions are fixed"),
    ],
)
def test_refusals(line, cause, cli):
    assert cause in " ".join(cli(line).err.split())


def test_another_layout_has_no_score():
    assert acatool.inspect(BEST, layout="cifar").benchmark is None
    assert acatool.inspect("resnet", layout="nb201").benchmark is None


def test_the_count_up_to_isomorphism_is_that_of_brute_force():
    three = itertools.product(plain.NAMES[:3], repeat=6)
    cells = [acatool.load(plain.string(ops)).normal for ops in three]
    assert (len(cells), len(set(classify(cells)))) == count_nb201(3)
    assert acatool.diversity(space="nb201").cells == 15_625


def test_a_difference_counts_the_one_cell_once(cli):
    found = acatool.diff(BEST, BEST.replace("nor_conv_1x1", "none"))
    assert (found.edit_distance, len(found.changes)) == (1, 1)
    assert cli("diff -o a.dot", BEST, RESIDUAL).code == cli("render -o b.dot", BEST).code == 0
    for file in ("a.dot", "b.dot"):
        assert "k−2" not in Path(file).read_text()
        assert "Reduction" not in Path(file).read_text()


def test_cells_are_drawn_evenly():
    drawn = [acatool.sample("nb201", seed=seed) for seed in range(500)]
    counts = Counter((state, e.source, e.op) for each in drawn for state, e in each.normal.edges())
    assert len(counts) == 30
    assert min(counts.values()) > 70
    assert acatool.inspect(acatool.sample("nb201", allocation="adaptive")).benchmark.note


def test_states_have_one_number_in_the_text_and_in_the_json(cli):
    edges = cli("inspect --json", BEST).json["cells"]["normal"]["edges"]
    printed = re.findall(r"^normal:(\d):(\d) +([a-z]\w+)", cli("inspect", BEST).out, re.MULTILINE)
    assert printed == [(str(each["state"]), str(each["source"]), each["op"]) for each in edges]
    other = BEST.replace("nor_conv_1x1", "none")
    (change,) = cli("diff --json", BEST, other).json["changes"]
    row = rf"normal +{change['state']} +operation +conv_1x1 from {change['before']['source']}"
    assert re.search(row, cli("diff", BEST, other).out)


HELD = "|nor_conv_3x3~0|+|none~0|avg_pool_3x3~1|+|skip_connect~0|nor_conv_1x1~1|nor_conv_3x3~2|"
PAIRS = [(op, int(source)) for op, source in re.findall(r"(\w+)~(\d)", HELD)]
ALPHA = np.eye(5)[[3, 0, 4, 1, 2, 3]]
CHOICES = {"0_1": "conv_3x3", "0_2": "none", "1_2": "avg_pool_3x3", "0_3": "skip_connect"}
CHOICES |= {"1_3": "conv_1x1", "2_3": "conv_3x3"}


@pytest.mark.parametrize(
    "text",
    [
        f"epoch 1\r\ngenotype = {PAIRS}\r\n{torch.full((6, 5), 0.2)}\r\n",
        json.dumps(CHOICES, indent=1),
        str({f"cell/{key}": op.upper() for key, op in CHOICES.items()}),
        "My best cell\n\n(2, 1, 0, 4, 3, 2)\n",
    ],
)
def test_other_programs_forms(text):
    Path("cell.txt").write_bytes(text.encode())
    assert acatool.load("cell.txt") == acatool.load(HELD)


def test_alpha_as_an_array_a_history_a_checkpoint_or_a_log():
    np.save("alpha.npy", ALPHA)
    np.save("history.npy", np.stack([0 * ALPHA, ALPHA])[:, None])
    torch.save({"search_model": {"arch_parameters": torch.tensor(ALPHA)}}, "seed-1.pth")
    Path("search.log").write_text(f"{torch.zeros(6, 5)}\n{torch.tensor(ALPHA)}\n")
    for file in ("alpha.npy", "history.npy", "seed-1.pth", "search.log"):
        assert acatool.convert(acatool.load(file, ops="nb201"), "nb201").text.strip() == HELD
        with pytest.raises(acatool.UserError, match="--ops nb201"):
            acatool.load(file)


def test_diff_sees_that_an_edge_leads_nowhere(cli):
    rest = "+|none~0|none~1|+|skip_connect~0|none~1|none~2|"
    assert "one function" in cli(f"diff |nor_conv_3x3~0|{rest} |none~0|{rest}").out
    assert "one function" not in cli(f"diff {HELD} |none~0|{rest}").out
