"""An NSA run's sections."""

from pathlib import Path

from acatool.draw.page import Picture, Section
from acatool.draw.plots import reliability
from acatool.reports.parts import learning, plotted
from acatool.stochastic.diagnose import DIAGNOSIS_FILE, diagnosis_panels
from acatool.stochastic.render import wirings_of_run, wirings_plot
from acatool.training.runs import read_history, read_result


def stochastic_sections(folder: Path) -> list[Section]:
    drawn = wirings_plot(wirings_of_run(folder)).picture()
    sections = [
        Section("The first architectures", pictures=[Picture("Their wirings", drawn, wide=True)]),
        *learning("Training", read_history(folder)),
    ]
    if result := read_result(folder):
        panel = reliability(result["reliability"], result["calibration_error"])
        sections.append(Section("Calibration", pictures=plotted("Reliability", [panel])))
    if found := read_result(folder, DIAGNOSIS_FILE):
        pictures = plotted("A plot of the diagnosis", diagnosis_panels(found))
        sections.append(Section("Diagnosis", pictures=pictures))
    return sections
