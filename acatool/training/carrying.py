"""Carrying trained layers over into the network of an edited genotype."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import cast

from torch import nn

from acatool.genotype.model import Genotype
from acatool.nets.cells.target import TargetCell, TargetNet
from acatool.plan.layers import Block

Key = tuple[object, ...]  # the same for a block before and after an edit


def is_edit_of(edited: Genotype, trained: Genotype) -> bool:
    """Tell whether a genotype comes from `edit`, and has other edges on the same nodes."""
    nodes = [[(c.states, c.concat) for c in g.cells.values()] for g in (edited, trained)]
    return "edits" in edited.provenance and edited.cells != trained.cells and nodes[0] == nodes[1]


def _blocks(net: TargetNet) -> Iterator[tuple[Key, str, Block, nn.Module]]:
    """Yield each block of the cells: its key, the name that a user knows, its plan and itself."""
    names = net.plan.genotype.named_edges()
    counts: Counter[Key] = Counter()
    for number, plan in enumerate(net.plan.cells):
        cell = net.cells[number]
        for state, block in enumerate(plan.slot.inputs):
            title = f"the input layers of {plan.slot.kind}:{state}"
            yield (number, "input", state), title, block, cell.get_submodule(f"inputs.{state}")
        yield (number, "gate"), "the gates", plan.gate, cell.get_submodule("gate")
        own = (name for name in names if name.kind == plan.slot.kind)
        modules = chain(*cast(TargetCell, cell).edges_by_node())
        for name, edge, module in zip(own, chain(*plan.nodes), modules, strict=False):
            # Twin edges with one operation are told apart by their order.
            place = (number, name.state, name.source, edge.edge.op)
            counts[place] += 1
            yield (*place, counts[place]), f"{name} ({edge.edge.op})", edge.op, module.op
            if edge.refill and module.refill is not None:
                yield (number, name), f"the refill of {name}", edge.refill, module.refill


def carry_over_cells(trained: TargetNet, net: TargetNet) -> list[str]:
    """Copy every block of the cells that is planned as it was, and return the others' names.

    Those keep their fresh weights, and learn even in a cell that is frozen.
    """
    old = {key: (block, module) for key, _, block, module in _blocks(trained)}
    fresh = []
    for key, name, block, module in _blocks(net):
        if key in old and old[key][0].layers == block.layers:
            module.load_state_dict(old[key][1].state_dict())
        elif block.cost.parameters:
            fresh.append(name)
            module.requires_grad_(True).train()
    return list(dict.fromkeys(fresh))
