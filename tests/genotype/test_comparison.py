from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from acatool import Cell, Edge, Genotype, diff, diversity, sample
from acatool.genotype.spaces import SPACES, links, make_space
from tests.helpers import cell, cells


def both(text, concat=None):
    return Genotype(cell(text, concat), cell("mp:0 mp:1"), "none")


BASE = both("s3:0 s5:1; d3:0 d5:1; id:2 mp:1")
RENUMBERED = both("d5:1 d3:0; s3:0 s5:1; id:3 mp:1")
ALTERED = both("s3:0 s5:1; d3:0 d5:1; id:3 mp:1")


def test_isomorphism_renumbers_nodes_and_never_inputs():
    assert (diff(BASE, RENUMBERED).isomorphic, diff(BASE, RENUMBERED).identical) == (True, False)
    assert not diff(BASE, ALTERED).isomorphic
    assert not diff(both("s3:0 s5:1"), both("s3:1 s5:0")).isomorphic
    assert not diff(both("s3:0 s3:0"), both("s3:0")).isomorphic
    assert not diff(both("s3:0; s3:1"), both("s3:0; s3:1", [3])).isomorphic


@given(cells(strengths=False), st.randoms())
def test_any_valid_renumbering_is_at_no_distance(original, rng):
    numbers, nodes = {0: 0, 1: 1}, []
    while waiting := [state for state in original.states if state not in numbers]:
        ready = [s for s in waiting if all(e.source in numbers for e in original.nodes[s - 2])]
        state = rng.choice(ready)
        nodes.append([Edge(e.op, numbers[e.source]) for e in original.nodes[state - 2][::-1]])
        numbers[state] = len(numbers)
    other = Cell(nodes, [numbers[state] for state in original.concat])
    found = diff(Genotype(original, original), Genotype(other, other))
    assert (found.isomorphic, found.edit_distance) == (True, 0)


@given(cells(strengths=False, most=3), cells(strengths=False, most=3))
def test_the_distance_is_symmetric_and_zero_only_for_the_same_graph(one, other):
    first, second = Genotype(one, one), Genotype(other, one)
    there, back = diff(first, second), diff(second, first)
    assert there.edit_distance == back.edit_distance
    assert there.isomorphic == (there.edit_distance == 0)


@pytest.mark.parametrize(
    ("text", "kinds"),
    [
        ("s3:0:.5 s5:1:.3", ["strength"]),
        ("s3:0:.5 d5:1:.4", ["operation"]),
        ("s3:0:.5 s5:0:.4", ["source"]),
        ("s3:0:.5", ["removed"]),
        ("s5:1:.4 s3:0:.5", ["order"]),
        ("s3:0:.5 s5:1:.4; id:2", ["added", "concat"]),
    ],
)
def test_changes_are_named(text, kinds):
    assert [change.kind for change in diff(both("s3:0:.5 s5:1:.4"), both(text)).changes] == kinds


def test_a_population():
    found = diversity(BASE, BASE, RENUMBERED, ALTERED).population
    assert (found.genotypes, found.distinct, found.distinct_up_to_isomorphism) == (4, 3, 2)
    assert found.distances == [[0, 1], [1, 0]]
    assert found.operations["reduce"] == {"max_pool_3x3": 8}
    assert [topology.count for topology in found.topologies["normal"]] == [4]


@pytest.mark.parametrize("space", [*SPACES, "s1"])
def test_a_sample_is_seeded_and_lies_in_its_space(space):
    drawn = sample(space, seed=3)
    assert drawn == sample(space, seed=3) != sample(space, seed=4)
    for kind, rows in make_space(space).cells.items():
        offered = dict(zip(links(4), rows, strict=True))
        assert all(e.op in offered[e.source, s] for s, e in drawn.cells[kind].edges())
        assert all(e.op != "none" for _, e in drawn.cells[kind].edges())


def test_samples_cover_a_space_evenly():
    seen = Counter(sample("s2", seed=seed, nodes=2).normal for seed in range(2400))
    assert len(seen) == 48
    assert 25 < min(seen.values()) <= max(seen.values()) < 80  # 50 each, give or take 7
