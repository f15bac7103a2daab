"""A training's sections: whatever its folder holds."""

from pathlib import Path

from acatool.draw.page import Picture, Section
from acatool.draw.plots import reliability
from acatool.draw.wirings import wirings_of_run, wirings_plot
from acatool.evaluation.diagnosis import DIAGNOSIS_FILE
from acatool.genotype.sources import GENOTYPE_FILE, load
from acatool.genotype.stored import SETTINGS_FILE
from acatool.genotype.wiring import WIRINGS_FILE
from acatool.reports.diagnosis import diagnosis_section
from acatool.reports.network import network_section
from acatool.reports.parts import learning, plotted
from acatool.store.files import Record, read_history, read_result
from acatool.store.migration import read_run


def _wirings_section(folder: Path) -> Section:
    pictures = [
        Picture(f"The wiring of {wiring.title}", wirings_plot([wiring]).picture())
        for wiring in wirings_of_run(folder)
    ]
    text = (
        f"These are the first {len(pictures)}. They share one set of weights with any others. "
        "Each node is a convolution of the mean of its arrows."
    )
    return Section("The architectures", text, pictures, folded=True)


def _calibration_section(result: Record) -> Section:
    bins = result["reliability"]
    claimed = sum(each["images"] * each["confidence"] for each in bins) / result["test_images"]
    excess = round(100 * (claimed - result["test_accuracy"]))
    leaning = "too sure" if excess > 0 else "too modest" if excess < 0 else "about right"
    text = (
        f"On average the model claims {claimed:.1%} and is right on {result['test_accuracy']:.1%}, "
        f"so it is {leaning}. The bars sort the {result['test_images']:,} images by the "
        "probability of their answer, and have their number on top. A bar below the line was too "
        "sure, and one above it too modest."
    )
    pictures = plotted("Reliability", [reliability(bins, result["calibration_error"])])
    return Section("Do its probabilities hold?", text, pictures)


def training_sections(folder: Path) -> list[Section]:
    if not (folder / SETTINGS_FILE).exists():
        return []
    run, result, sections = read_run(folder), read_result(folder), []
    if "reliability" in result:
        sections.append(_calibration_section(result))
    if (folder / GENOTYPE_FILE).exists() and run.shape:
        sections.append(network_section(load(folder / GENOTYPE_FILE), run.shape))
    if found := read_result(folder, DIAGNOSIS_FILE):
        sections.append(diagnosis_section(found))
    if (folder / WIRINGS_FILE).exists():
        sections.append(_wirings_section(folder))
    return sections + learning("Training, epoch by epoch", read_history(folder), run.train)
