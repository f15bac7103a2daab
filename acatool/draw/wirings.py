"""Wirings as arc diagrams: one panel for each stage of each architecture."""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from acatool.console import plural
from acatool.draw.dot import INK, MUTED
from acatool.draw.plots import Panel, Plot, colour
from acatool.errors import UserError, require_whole, within
from acatool.files import PathLike, write_json
from acatool.genotype.spaces import NSA_NODES, NSA_STAGES
from acatool.genotype.stored import require_expendable
from acatool.genotype.wiring import (
    MAX_ARCHITECTURES,
    WIRINGS_FILE,
    Wiring,
    as_index,
    from_dict,
    named_wiring,
    require_index,
)

MAX_DRAWN, SHOWN_OF_A_RUN = 12, 6
CAPTION = "Grey arrows are always there; blue ones are skips."


def _stage(wiring: Wiring, stage: int) -> Panel:
    """Draw a stage. Sum i makes tensor i + 1, so a skip [i, j] is an arc from j to i + 1."""

    def draw(axes: Any) -> None:
        skips, end = wiring.skips[stage], wiring.nodes + 1
        arcs = [(n, n + 1) for n in range(end)] + [(j, i + 1) for i, j in skips]
        for source, target in arcs:
            chain, bend = target == source + 1, 0.3 if source % 2 else -0.3
            arrow = {"arrowstyle": "-|>", "color": MUTED if chain else colour(0)}
            arrow |= {"connectionstyle": f"arc3,rad={0 if chain else bend}"}
            sizes = {"shrinkA": 9, "shrinkB": 9, "mutation_scale": 7, "linewidth": 0.9}
            axes.annotate("", (target, 0), (source, 0), arrowprops=arrow | sizes)
        fills = ["#dbe9f6", *["#f1f3f4"] * wiring.nodes, "#fdf0d5"]
        axes.scatter(range(end + 1), [0] * (end + 1), 340, fills, edgecolors=MUTED, linewidths=0.6)
        for place, name in enumerate(["in", *range(1, end), "out"]):
            axes.text(place, 0, name, ha="center", va="center_baseline", color=INK)
        axes.set(xlim=(-0.5, end + 0.5), ylim=(-1, 1))
        title = f"{wiring.title}, stage {stage + 1}: {plural(len(skips), 'skip')}"
        axes.set_title(title, size="medium")
        axes.set_axis_off()

    return draw


def wirings_plot(wirings: Sequence[Wiring]) -> Plot:
    """Draw one wiring's stages below each other, or a row of stages for each of several."""
    panels = [_stage(wiring, stage) for wiring in wirings for stage in range(NSA_STAGES)]
    columns = NSA_STAGES if len(wirings) > 1 else 1
    width = 0.44 * (max(wiring.nodes for wiring in wirings) + 2)
    return Plot(panels, columns, (max(width, 3.4), 0.28 * width + 0.5), CAPTION)


def wirings_of_run(folder: Path, indices: Sequence[int] = ()) -> list[Wiring]:
    """Read the wirings of an NSA run at these indices, by default its first few."""
    path = folder / WIRINGS_FILE
    if not path.is_file():
        raise UserError(f"{folder} is no NSA run: it holds no {WIRINGS_FILE}.")
    with within(path), path.open("rb") as file:
        lines = list(islice(file, MAX_ARCHITECTURES))
        for index in indices:
            require_index(index, len(lines))
        try:
            chosen = indices or range(min(len(lines), SHOWN_OF_A_RUN))
            return [replace(from_dict(json.loads(lines[index])), index=index) for index in chosen]
        except json.JSONDecodeError as error:
            raise UserError(f"it is damaged ({error}).") from error


def find_wirings(names: Sequence[int | PathLike], nodes: int = NSA_NODES) -> list[Wiring]:
    """Find named wirings. Indices count in a run among the names, or else in the seeded set."""
    indices = [index for index in map(as_index, names) if index is not None]
    runs = [name for name in names if as_index(name) is None and Path(str(name)).is_dir()]
    wirings = []
    for name in names or [0]:
        index = as_index(name)
        if name in runs:
            wirings += wirings_of_run(Path(str(name)), indices)
        elif index is None:
            wirings.append(named_wiring(name, nodes))
        elif not runs:
            require_index(index, MAX_ARCHITECTURES)
            wirings.append(replace(named_wiring(f"seed:{index + 1}", nodes), index=index))
    return wirings


def write_wirings(wirings: Sequence[Wiring], out: PathLike) -> Path:
    """Draw wirings into a picture, or write one as JSON."""
    if Path(out).suffix.lower() != ".json":
        require_whole("the number of architectures in a picture", len(wirings), 1, MAX_DRAWN)
        return wirings_plot(wirings).write(out)
    if len(wirings) > 1:
        raise UserError(
            f"a JSON file holds one wiring, and {len(wirings)} are named. Add an index."
        )
    require_expendable(out)
    return write_json(out, wirings[0].to_dict())


def nsa_render(
    *architectures: int | PathLike, out: PathLike = "wirings.svg", nodes: int = NSA_NODES
) -> Path:
    """Draw architectures: indices from 0, `seed:N`, `residual`, JSON files or an NSA run."""
    return write_wirings(find_wirings(architectures, nodes), out)
