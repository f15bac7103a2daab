"""A training's sections: whatever its folder holds."""

from pathlib import Path

from acatool.draw.page import Picture, Section
from acatool.draw.plots import reliability
from acatool.genotype.sources import GENOTYPE_FILE, load
from acatool.genotype.wiring import WIRINGS_FILE
from acatool.reports.network import network_section
from acatool.reports.parts import learning, plotted
from acatool.runs.files import read_history, read_result
from acatool.runs.migration import read_run
from acatool.stochastic.diagnose import DIAGNOSIS_FILE, diagnosis_panels
from acatool.stochastic.render import wirings_of_run, wirings_plot


def _wirings_section(folder: Path) -> Section:
    pictures = [
        Picture(f"The wiring of {wiring.title}", wirings_plot([wiring]).picture())
        for wiring in wirings_of_run(folder)
    ]
    text = "They share one set of weights. Each node is a convolution of the mean of its arrows."
    return Section("The first architectures", text, pictures)


def training_sections(folder: Path) -> list[Section]:
    sections = []
    if (folder / GENOTYPE_FILE).exists() and (shape := read_run(folder).shape):
        genotype = load(folder / GENOTYPE_FILE)
        sections.append(network_section(genotype, shape.to_dict()))
    if (folder / WIRINGS_FILE).exists():
        sections.append(_wirings_section(folder))
    sections += learning("Training", read_history(folder))
    result = read_result(folder)
    if "reliability" in result:
        panel = reliability(result["reliability"], result["calibration_error"])
        claimed = (
            sum(each["images"] * each["confidence"] for each in result["reliability"])
            / result["test_images"]
        )
        text = (
            f"The {result['test_images']:,} test images, by the probability that the model gave "
            "its answer. Each bar has their number on top. On average it claims "
            f"{claimed:.1%} and is right on {result['test_accuracy']:.1%}."
        )
        sections.append(Section("Calibration", text, plotted("Reliability", [panel])))
    if found := read_result(folder, DIAGNOSIS_FILE):
        pictures = plotted("A plot of the diagnosis", diagnosis_panels(found))
        text = (
            f"Single architectures' accuracies on {found['test_images']:,} test images, under "
            "running and under batch statistics; and the ensemble's accuracy as it grows."
        )
        sections.append(Section("Diagnosis", text, pictures))
    return sections
