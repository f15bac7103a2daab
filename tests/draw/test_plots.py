import pytest
from matplotlib.figure import Figure

from acatool.draw.plots import lines


@pytest.mark.parametrize("values", [[0.1, 300], [2.5, 8]])
def test_a_logarithmic_axis_fits_its_values_and_has_plain_numbers(values):
    figure = Figure()
    axes = figure.add_subplot()
    lines("", "epoch", {"": ([1, 2], values)}, log=True)(axes)
    figure.draw_without_rendering()
    low, high = axes.get_ylim()
    assert values[0] / 2 < low < values[0] < values[1] < high < 2 * values[1]
    labels = [label.get_text() for label in axes.get_yticklabels(which="both")]
    assert sum(low < float(label) < high for label in labels if label) >= 2
