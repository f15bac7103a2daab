"""NSA's diagnosis: each plot with what it asks, and what it found."""

from collections.abc import Iterator
from statistics import fmean

from acatool.draw.page import Picture, Section
from acatool.draw.plots import Plot
from acatool.evaluation.diagnosis import diagnosis_panels
from acatool.store.files import Record


def _captions(found: Record) -> Iterator[str]:
    """In the order of the panels."""
    seen, ensemble = found["seen"], found["ensemble_accuracy"]
    yield (
        "Can the architectures share one batch norm? Each is tested with the running statistics "
        "that all share, and with its own batch's. The gap is the mean distance between the two "
        f"accuracies, here {100 * found['batch_norm_gap']:.1f} points. var(μ) is how much a "
        "batch's mean varies with the architectures drawn. Both should be small."
    )
    yield (
        f"Do more passes help? The first alone scores {ensemble[0]:.1%}, and the mean of "
        f"{len(ensemble)} scores {ensemble[-1]:.1%}."
    )
    for mode, auc in (found["seen_auc"] or {}).items():
        yield (
            f"Do the weights serve new architectures, under {mode} statistics? Those seen in "
            f"training average {fmean(seen[mode]):.1%}, and unseen ones "
            f"{fmean(found['unseen'][mode]):.1%}. The AUC, {auc:.2f}, is the chance that a seen "
            "one beats an unseen one; 0.5 is no difference."
        )


def diagnosis_section(found: Record) -> Section:
    pictures = [
        Picture("A plot of the diagnosis", Plot([panel]).picture(), caption=caption)
        for panel, caption in zip(diagnosis_panels(found), _captions(found), strict=True)
    ]
    text = f"Each architecture was tested alone, on {found['test_images']:,} images."
    return Section("How well the weights are shared", text, pictures)
