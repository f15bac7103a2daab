from itertools import combinations, permutations, product

import pytest

from acatool import UserError, diversity
from acatool.genotype.spaces import OPERATIONS, links, make_space
from acatool.plan.network import allocate
from tests.helpers import cell


@pytest.mark.parametrize(
    ("nodes", "operations", "cells", "classes"),
    [
        (2, 2, 48, 42),
        (3, 3, 13_122, 7_914),
        (4, 4, 11_796_480, 4_367_524),
        (4, 7, 1_037_664_180, 382_128_166),
    ],
)
def test_reference_counts(nodes, operations, cells, classes):
    found = diversity(space=OPERATIONS[: operations + 1], nodes=nodes)  # the first is none
    assert (found.cells, found.cells_up_to_isomorphism) == (cells, classes)
    assert found.architectures == cells**2


def brute_force(nodes, candidates):
    offered = dict(zip(links(nodes), candidates, strict=True))
    states = range(2, 2 + nodes)
    choices = [
        [
            ((a, state, first), (b, state, second))
            for a, b in combinations(range(state), 2)
            for first, second in product(offered[a, state], offered[b, state])
        ]
        for state in states
    ]
    cells = [sum(chosen, ()) for chosen in product(*choices)]
    numberings = [(0, 1, *order) for order in permutations(states)]
    classes = {
        min(tuple(sorted((new[a], new[b], op) for a, b, op in edges)) for new in numberings)
        for edges in cells
    }
    return len(cells), len(classes)


@pytest.mark.parametrize(
    ("space", "nodes"), [("s6", 1), ("s6", 2), ("s2", 3), ("noise", 4), ("noise", 5)]
)
def test_counts_equal_brute_force(space, nodes):
    found = diversity(space=space, nodes=nodes)
    expected = brute_force(nodes, make_space(space, nodes).normal)
    assert (found.cells, found.cells_up_to_isomorphism) == expected


@pytest.mark.slow
@pytest.mark.parametrize("nodes", [1, 2, 3, 4])
def test_the_tabled_counts_of_s1_equal_brute_force(nodes):
    found, space = diversity(space="s1", nodes=nodes), make_space("s1", nodes)
    assert (found.cells, found.cells_up_to_isomorphism) == brute_force(nodes, space.normal)
    assert (found.cells, found.reduce_cells_up_to_isomorphism) == brute_force(nodes, space.reduce)


def test_reference_allocations():
    assert vars(diversity().allocations) == {
        "lower_bound": 2_821_109_907_456,
        "one_width": 645_753_531_245_761,
        "network": 46_031_504_945_761_969_921,
    }


def test_allocation_counts_equal_what_strengths_can_express():
    nodes = [cell(f"s3:0:{n / 100} s3:1:1").nodes[0] for n in range(1, 101)]
    nodes += [node[::-1] for node in nodes]

    def ways(*widths):
        return len({str([allocate(n, "adaptive", width) for width in widths]) for n in nodes})

    counted = diversity(nodes=1, channels=3).allocations
    assert (counted.one_width, counted.network) == (ways(3) ** 2, ways(3, 6, 12) ** 2)


def test_darts_is_its_own_measure():
    assert diversity(space="s").ratio_to_darts["architectures"] == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"nodes": 17}, "nodes"),
        ({"space": "none"}, "besides none"),
        ({"space": "s1", "nodes": 5}, "4 nodes"),
        ({"space": "sep_conv_3x3,dil_conv_3x4"}, "mean 'dil_conv_3x3'"),
    ],
)
def test_refusals(options, cause):
    with pytest.raises(UserError, match=cause):
        diversity(**options)
