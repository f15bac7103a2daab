"""A training's sections: whatever its folder holds."""

from pathlib import Path

from acatool.draw.page import Picture, Section
from acatool.draw.plots import reliability
from acatool.genotype.sources import GENOTYPE_FILE, load
from acatool.genotype.stored import read_settings
from acatool.genotype.wiring import WIRINGS_FILE
from acatool.reports.network import network_section
from acatool.reports.parts import learning, plotted
from acatool.stochastic.diagnose import DIAGNOSIS_FILE, diagnosis_panels
from acatool.stochastic.render import wirings_of_run, wirings_plot
from acatool.training.runs import read_history, read_result


def training_sections(folder: Path) -> list[Section]:
    sections = []
    if (folder / GENOTYPE_FILE).exists():
        genotype = load(folder / GENOTYPE_FILE)
        sections.append(network_section(genotype, read_settings(folder)["shape"]))
    if (folder / WIRINGS_FILE).exists():
        picture = Picture(
            "Their wirings", wirings_plot(wirings_of_run(folder)).picture(), wide=True
        )
        sections.append(Section("The first architectures", pictures=[picture]))
    sections += learning("Training", read_history(folder))
    result = read_result(folder)
    if "reliability" in result:
        panel = reliability(result["reliability"], result["calibration_error"])
        sections.append(Section("Calibration", pictures=plotted("Reliability", [panel])))
    if found := read_result(folder, DIAGNOSIS_FILE):
        pictures = plotted("A plot of the diagnosis", diagnosis_panels(found))
        sections.append(Section("Diagnosis", pictures=pictures))
    return sections
