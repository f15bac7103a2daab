"""Plots: their common look, and the kinds that runs need. They take plain numbers."""

import io
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, groupby, product
from math import ceil
from pathlib import Path
from statistics import fmean, stdev
from textwrap import fill
from typing import Any

import numpy as np

from acatool.console import printable, warn
from acatool.draw.dot import INK, LEAST_POINTS, MUTED, PALE, PNG_DPI
from acatool.errors import UserError
from acatool.files import PathLike, write_atomically

KINDS = ("svg", "png", "pdf")
MAX_LABELLED_CLASSES, MAX_LABEL = 30, 18
LONGEST_LINE = 26  # characters of a row's name
LONGEST_IN_TWO_COLUMNS = 24  # characters of a name in a legend
STRETCHED_POINTS = 0.3  # of accuracy: below the best by more, an axis turns logarithmic
# For the letters that matplotlib's own font lacks, if one of them is installed.
FALLBACK_FONTS = ("Noto Sans CJK JP", "Microsoft YaHei", "PingFang SC", "Arial Unicode MS")
MISSING_GLYPH = "missing from"  # in matplotlib's warnings
DASHES = ("-", "--", ":", "-.", (0, (8, 5)))
PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#1a1a1a", "#8c6d31")
STYLE: dict[Any, Any] = {
    "font.size": LEAST_POINTS,
    "text.parse_math": False,  # a $ in a user's name is a dollar sign
    "text.color": INK,
    "axes.edgecolor": PALE,
    "axes.labelcolor": MUTED,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "legend.frameon": False,
    "legend.columnspacing": 1,
    "legend.handlelength": 1.4,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "svg.hashsalt": "acatool",  # the same plot gives the same bytes
}

Panel = Callable[[Any], None]  # draws on one matplotlib Axes
Series = Mapping[str, tuple[Sequence[float], Sequence[float]]]  # each line's x and y


@dataclass(frozen=True)
class Plot:
    """Panels in a grid. Nothing is drawn until a picture is asked for."""

    panels: Sequence[Panel]
    columns: int = 1
    inches: tuple[float, float] = (4.2, 3)  # of one panel
    caption: str = ""

    def _drawn(self, kind: str, style: Mapping[Any, Any]) -> tuple[bytes, bool]:
        """Return the picture, and whether the fonts lacked any of its letters."""
        from matplotlib import rc_context
        from matplotlib.figure import Figure

        rows, file = ceil(len(self.panels) / self.columns), io.BytesIO()
        with rc_context({**STYLE, **style}), warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", f".*{MISSING_GLYPH}")
            size = self.columns * self.inches[0], rows * self.inches[1]
            figure = Figure(size, layout="constrained")
            for place, panel in enumerate(self.panels, 1):
                panel(figure.add_subplot(rows, self.columns, place))
            if self.caption:
                figure.supxlabel(self.caption, size="medium", color=MUTED)
            undated = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}.get(kind)
            figure.savefig(file, format=kind, dpi=PNG_DPI, metadata=undated)
        return file.getvalue(), any(MISSING_GLYPH in str(each.message) for each in caught)

    def picture(self, kind: str = "svg") -> bytes:
        """Draw the plot as `svg`, `png` or `pdf`."""
        from matplotlib.font_manager import fontManager

        picture, lacks_letters = self._drawn(kind, {})
        if not lacks_letters:
            return picture
        # An SVG file can leave its text to the viewer's fonts.
        installed = [name for name in FALLBACK_FONTS if name in fontManager.get_font_names()]
        style = {"font.family": ["DejaVu Sans", *installed, "sans-serif"], "svg.fonttype": "none"}
        picture, lacks_letters = self._drawn(kind, style)
        if lacks_letters and kind != "svg":
            warn(f"no font here has all letters of the names in a .{kind} plot. Draw it as .svg.")
        return picture

    def write(self, out: PathLike) -> Path:
        """Draw the plot into a file, whose suffix picks the format."""
        return write_atomically(out, self.picture(plot_kind(out)))


def plot_kind(out: PathLike) -> str:
    """Return the format that a file's suffix picks, and refuse any other suffix."""
    kind = Path(out).suffix.lower().removeprefix(".")
    if kind not in KINDS:
        raise UserError(f"cannot draw into {out}. End its name in .{', .'.join(KINDS)}.")
    return kind


def colour(number: int) -> str:
    """Return the palette's colour for the line of this number."""
    return PALETTE[number % len(PALETTE)]


def _legend_below(axes: Any, columns: int) -> None:
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, 0), borderaxespad=4, ncols=columns)


def _below_best(axes: Any, axis: str, best: float, worst: float) -> None:
    """Stretch an axis of accuracy just below the best, where good cells differ."""
    functions = (
        lambda accuracy: -np.arcsinh((best - accuracy) / STRETCHED_POINTS),
        lambda place: best - STRETCHED_POINTS * np.sinh(-place),
    )
    getattr(axes, f"set_{axis}scale")("function", functions=functions)
    ticks = [best, round(best - 0.5, 1), round(best - 2), round(best - 8), round(best - 30)]
    getattr(axes, f"set_{axis}ticks")(ticks, [f"{tick:g}" for tick in ticks])
    getattr(axes, f"set_{axis}lim")(best - 1.3 * max(best - worst, 1), best + 0.1)


def lines(
    title: str,
    x_label: str,
    series: Series,
    *,
    colours: Mapping[str, str] | None = None,
    y_label: str = "",
    limits: tuple[float, float] | None = None,
    log: bool = False,
    marks: Mapping[str, float] | None = None,
) -> Panel:
    """Plot lines over whole numbers, such as epochs. `marks` are accuracies to compare with."""

    def draw(axes: Any) -> None:
        for number, (name, (x, y)) in enumerate(series.items()):
            ink, marker = (colours or {}).get(name, colour(number)), "." if len(x) < 16 else ""
            axes.plot(x, y, label=name, color=ink, marker=marker, clip_on=False)
        if log:  # before the limits are set
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter("{x:g}")  # the default needs math text, which is off
            is_narrow = axes.get_ylim()[1] < 10 * axes.get_ylim()[0]
            axes.yaxis.set_minor_formatter("{x:g}" if is_narrow else "")
        axes.set(title=title, xlabel=x_label, ylabel=y_label, ylim=limits)
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
        if marks:
            for (name, level), dashes in zip(marks.items(), cycle(DASHES)):
                axes.axhline(level, label=name, color=MUTED, linestyle=dashes, linewidth=0.8)
            lowest = min(*marks.values(), *(min(y) for _, y in series.values()))
            _below_best(axes, "y", max(marks.values()), lowest)
        if marks or len(series) > 2:  # so many lines leave no room for the legend between them
            _legend_below(axes, 2 if max(map(len, series)) <= LONGEST_IN_TWO_COLUMNS else 1)
        elif len(series) == 2 or colours:  # a lone line of a study is still named
            axes.legend()

    return draw


def learning_curves(history: Iterable[Mapping[str, Any]]) -> list[Panel]:
    """Plot every loss of a run's history in one panel, and every accuracy in another."""
    records, panels = list(history), []
    for measure in ("loss", "accuracy"):
        names = dict.fromkeys(key for each in records for key in each if key.endswith(measure))
        series = {
            name.removesuffix(f"_{measure}"): (
                [each["epoch"] for each in records if name in each],
                [each[name] for each in records if name in each],
            )
            for name in names
        }
        lone = f" ({next(iter(series))})" if len(series) == 1 else ""
        panels.append(lines(measure.capitalize() + lone, "epoch", series, y_label=measure))
    return panels


def histograms(title: str, x_label: str, samples: Mapping[str, Sequence[float]]) -> Panel:
    """Plot samples in bars side by side, each in per cent of its size."""

    def draw(axes: Any) -> None:
        values = [value for sample in samples.values() for value in sample]
        margin = max(0.02 * (max(values) - min(values)), 1e-3)
        span = min(values) - margin, max(values) + margin
        axes.hist(
            list(samples.values()),
            15,
            range=span,
            weights=[[100 / len(sample)] * len(sample) for sample in samples.values()],
            label=[f"{name} ({len(sample)})" for name, sample in samples.items()],
            color=PALETTE[: len(samples)],
        )
        axes.set(title=title, xlabel=x_label, ylabel="% of the architectures")
        axes.locator_params(axis="x", nbins=5)
        _legend_below(axes, 2)

    return draw


def scatter(
    label: str, values: Sequence[float], accuracies: Sequence[float], spearman: float | None
) -> Panel:
    """Plot cells' true accuracies against their ranks by a score, which no outlier can squeeze."""
    from scipy.stats import rankdata

    percentiles = 100 * (rankdata(values) - 0.5) / len(values)

    def draw(axes: Any) -> None:
        axes.plot(percentiles, accuracies, ".", color=colour(0), alpha=0.5)
        _below_best(axes, "y", max(accuracies), min(accuracies))
        title = "The same for every cell" if spearman is None else f"Spearman's ρ = {spearman:.2f}"
        axes.set(title=title, xlabel=f"percentile by {printable(label)}", xlim=(0, 100))
        axes.set_ylabel("CIFAR-10 accuracy, % (stretched)")

    return draw


def reliability(bins: Sequence[Mapping[str, float]], error: float) -> Panel:
    """Plot accuracy by confidence, with each bin's count, since the low bins hold few."""

    def draw(axes: Any) -> None:
        lows, heights = [each["low"] for each in bins], [each["accuracy"] for each in bins]
        width = bins[0]["high"] - bins[0]["low"]
        bars = axes.bar(lows, heights, width, align="edge", color=colour(5), edgecolor="white")
        counts = [f"{each['images']:,}" for each in bins]
        axes.bar_label(bars, counts, rotation=90, padding=2, color=MUTED)
        axes.plot([0, 1], [0, 1], "--", color=MUTED, linewidth=1, label="perfectly calibrated")
        axes.set(xlabel="top probability", ylabel="accuracy", xlim=(0, 1), ylim=(0, 1.35))
        axes.set_yticks([0, 0.5, 1])
        axes.set_title(f"Reliability (calibration error {error:.4f})")
        _legend_below(axes, 1)

    return draw


def confusion_plot(names: Sequence[str], counts: Sequence[Sequence[int]]) -> Plot:
    """Plot a confusion matrix, shaded by shares of each row so that rare classes show."""
    shares = [[count / max(sum(row), 1) for count in row] for row in counts]
    names = list(map(printable, names))
    labels = [name if len(name) <= MAX_LABEL else f"{name[: MAX_LABEL - 1]}…" for name in names]

    def draw(axes: Any) -> None:
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, interpolation="none")
        axes.set(title="Confusion", xlabel="predicted class", ylabel="true class")
        axes.spines[:].set_visible(True)
        if len(names) > MAX_LABELLED_CLASSES:
            return
        axes.set_xticks(range(len(names)), labels, rotation=45, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(len(names)), labels)
        for row, column in product(range(len(names)), repeat=2):
            if counts[row][column]:
                ink = "white" if shares[row][column] > 0.55 else INK
                axes.text(column, row, counts[row][column], ha="center", va="center", color=ink)

    side = max(1.5 + 0.29 * min(len(names), MAX_LABELLED_CLASSES), 3.4)
    return Plot([draw], inches=(side, side))


def _name_rows(axes: Any, names: Sequence[str]) -> None:
    axes.set_yticks(range(len(names)), [fill(name, LONGEST_LINE) for name in names])
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.grid(color=PALE, linewidth=0.3)


def spreads(title: str, samples: Mapping[str, Sequence[float]], best: float | None = None) -> Panel:
    """Plot a row of accuracies for each name, over their mean ± deviation.

    The axis is stretched below any `best`. Of panels side by side, the first has the names.
    """

    def draw(axes: Any) -> None:
        for row, sample in enumerate(samples.values()):
            axes.plot(sample, [row] * len(sample), "o", color=colour(0), alpha=0.6)
            if len(sample) > 1:
                deviation = None if best else stdev(sample)  # which a stretched axis would distort
                axes.errorbar(fmean(sample), row, xerr=deviation, fmt="|", color=INK, markersize=12)
        if best:
            _below_best(axes, "x", best, min(map(min, samples.values())))
        _name_rows(axes, list(samples))
        axes.set(title=title, xlabel="accuracy, % (stretched)" if best else "accuracy, %")
        axes.label_outer()

    return draw


def trade_off(nets: Sequence[Mapping[str, Any]]) -> Panel:
    """Plot nets by `latency_ms` and `test_accuracy`, each with any `test_interval`."""

    def draw(axes: Any) -> None:
        latencies = [each["latency_ms"] for each in nets]
        axes.plot(latencies, [100 * each["test_accuracy"] for each in nets], "o-", clip_on=False)
        for latency, each in zip(latencies, nets, strict=True):
            ends = [100 * end for end in each.get("test_interval", ())]
            axes.plot([latency] * len(ends), ends, "_-", color=colour(0), linewidth=0.8)
        axes.set(xlabel="latency, ms", ylabel="accuracy, %, with its 95% interval")
        axes.set_xlim(0, 1.15 * max(latencies))  # from 0, or noise would look like a difference
        low, high = axes.get_ylim()
        axes.set_ylim(max(low, 0), min(high, 100))
        axes.locator_params(axis="x", nbins=5)

    return draw


def differences(title: str, gaps: Mapping[str, Mapping[str, Any]]) -> Plot:
    """Plot a row for each name: a `difference` of accuracies, with its `interval`."""

    def draw(axes: Any) -> None:
        for row, gap in enumerate(gaps.values()):
            axes.plot([100 * end for end in gap["interval"]], [row, row], "|-", color=colour(0))
            axes.plot(100 * gap["difference"], row, "o", color=colour(0))
        axes.axvline(0, color=MUTED, linestyle="--", linewidth=1)
        _name_rows(axes, list(gaps))
        axes.set(title=title, xlabel="points, with the 95% interval")

    return Plot([draw], inches=(4.2, 1 + 0.45 * len(gaps)))


def scored_cuts(cuts: Sequence[Mapping[str, Any]], chosen: Mapping[str, Any] | None) -> Plot:
    """Plot backbones by `latency_ms` and `accuracy`, with a line through the cuts of each size."""

    def draw(axes: Any) -> None:
        names = list(dict.fromkeys(each["name"] for each in cuts))
        for (name, sides), group in groupby(cuts, lambda each: (each["name"], each["sides"])):
            own, ink = list(group), colour(names.index(name))
            x, y = [each["latency_ms"] for each in own], [100 * each["accuracy"] for each in own]
            axes.plot(x, y, ".-", color=ink, linewidth=0.8)
            axes.annotate(
                "{}×{}".format(*sides),
                (x[-1], y[-1]),
                (8, -3),
                textcoords="offset points",
                color=ink,
            )
        for number, name in enumerate(names):
            axes.plot([], [], ".-", color=colour(number), label=printable(name.partition(".")[0]))
        if chosen:
            ring = {"markersize": 13, "markerfacecolor": "none", "color": INK}
            axes.plot(chosen["latency_ms"], 100 * chosen["accuracy"], "o", label="chosen", **ring)
        axes.set(xlabel="latency, ms", ylabel="accuracy of the frozen features, %")
        axes.margins(x=0.2)
        _legend_below(axes, 2)

    return Plot([draw], inches=(4.3, 4))


def kept_blocks(
    title: str, outputs: Sequence[Sequence[int]], macs: Sequence[int], kept: int
) -> Plot:
    """Draw a backbone's blocks from the stem down, as bars of their cost. The first are `kept`."""

    def draw(axes: Any) -> None:
        rows = range(1, len(macs) + 1)
        inks = [colour(0) if row <= kept else PALE for row in rows]
        bars = axes.barh(rows, [each / 1e6 for each in macs], color=inks)
        sizes = ["×".join(map(str, each)) for each in outputs]
        axes.bar_label(bars, sizes, padding=3, color=MUTED)
        axes.set_yticks(rows, ["stem", *(f"block {row}" for row in rows[1:])])
        axes.axhline(
            kept + 0.5, color=INK, linestyle="--", linewidth=1, label="the new head reads here"
        )
        axes.set(xlabel="million multiply-adds, and each block's output")
        axes.figure.suptitle(printable(title), size=10)
        axes.margins(x=0.3, y=0.03)
        axes.invert_yaxis()
        _legend_below(axes, 1)

    return Plot([draw], inches=(4.3, 1.5 + 0.2 * len(macs)))
