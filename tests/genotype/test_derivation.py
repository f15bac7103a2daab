from pathlib import Path

import numpy as np
import pytest
import torch

from acatool import UserError, load
from acatool.genotype.derive import derive, pruned
from acatool.genotype.spaces import make_space

ALPHA = torch.zeros(5, 8)
ALPHA[2:] = torch.tensor(
    [[1, 1, 1, 1, 5, 1, 1, 1], [10, 10, 10, 11, 10, 10, 10, 10], [10, 15, 10, 10, 10, 10, 10, 10]]
)
TABLES = {"alphas_normal": ALPHA, "alphas_reduce": ALPHA}


def edges(node):
    return [(edge.op, edge.source, round(edge.strength, 4)) for edge in node]


def derived(table, space, skip_limit=None):
    return derive({"normal": table, "reduce": table}, space, "none", skip_limit).normal


def write(path):
    if path.suffix == ".pt":
        torch.save({"state_dict": {f"module.{k}": v for k, v in TABLES.items()}}, path)
    elif path.suffix == ".npz":
        np.savez(path, **TABLES)
    elif path.suffix == ".npy":
        np.save(path, torch.stack([ALPHA, ALPHA]))
    else:
        path.write_text(f"epoch 3\n{ALPHA.softmax(1)}\n{ALPHA.softmax(1)}\n")


@pytest.mark.parametrize("name", ["a.pt", "a.npz", "a.npy", "printed.log"])
def test_edges_are_ranked_by_strength_and_not_by_alpha(name):
    write(Path(name))
    kept = edges(load(name, ops="darts").normal.nodes[1])
    assert kept == [("max_pool_3x3", 2, 0.9550), ("sep_conv_3x3", 0, 0.8864)]
    assert load(name, ops="pt.darts").normal.nodes[1][0].op == "avg_pool_3x3"
    with pytest.raises(UserError, match="--ops darts"):
        load(name)
    with pytest.raises(UserError, match="8 columns"):
        load(name, ops="s6")


def test_beta_weighs_the_edges():
    beta = torch.tensor([0.0, 0, 0, 5, -5])
    torch.save({**TABLES, "betas_normal": beta, "betas_reduce": beta}, "a.pt")
    first, second = load("a.pt", ops="darts").normal.nodes[1]
    assert (first.source, second.source) == (1, 0)
    assert first.strength == pytest.approx(0.2797 * beta[2:].softmax(0)[1].item(), abs=1e-4)


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_a_checkpoint_is_never_unpickled():
    torch.save({**TABLES, "model": Trap()}, "a.pt")
    with pytest.raises(UserError):
        load("a.pt", ops="darts")
    assert not Path("ran").exists()


def test_none_is_never_kept():
    row = [0.4717, 0.0458, 0.0496, 0.0945, 0.1113, 0.0556, 0.0953, 0.0762]
    assert edges(derived([row] * 2, make_space("s", 1)).nodes[0])[0] == ("sep_conv_3x3", 0, 0.1113)


def test_the_weakest_skips_give_way_to_the_limit():
    table = [[0.9, 0.1], [0.6, 0.4], [0.7, 0.3], [0.8, 0.2], [0.45, 0.55]]
    cell = derived(table, make_space("s2", 2), skip_limit=2)
    skips = [(state, edge.source) for state, edge in cell.edges() if edge.op == "skip_connect"]
    assert skips == [(2, 0), (3, 1)]


def test_pruning_keeps_each_edge_its_own_strongest():
    table = [[0.1, 0.4, 0.2, 0.3], [0.5, 0.1, 0.3, 0.1]]
    space = pruned(make_space("s6", 1), {"normal": table, "reduce": table}, 2)
    assert space.normal == (("sep_conv_5x5", "dil_conv_5x5"), ("sep_conv_3x3", "dil_conv_3x3"))
