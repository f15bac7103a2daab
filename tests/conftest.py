import gc
import io
import json
import os
import shutil
from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from selenium import webdriver

import acatool
from acatool.cli import main
from acatool.plugins import PLUGIN_FILES
from tests.helpers import ROOT, TINY, blobs, forget_registrations
from tests.twins import require_kernel

torch.set_num_threads(1)  # the suite runs a process on each core
gc.set_threshold(50_000)  # each full collection walks all of torch


# What a machine that runs CI may lack. There, any other skip would hide a failure.
EXPECTED_SKIPS = ("needs a CUDA GPU", "this processor lacks it", "needs a compiler for x86")


def _fail_if_unexpectedly_skipped(report):
    if report.skipped and os.environ.get("CI"):
        reason = report.longrepr[-1].removeprefix("Skipped: ")
        if reason not in EXPECTED_SKIPS:
            report.outcome, report.longrepr = "failed", f"CI does not expect the skip: {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_if_unexpectedly_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_unexpectedly_skipped((yield))


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip("needs a CUDA GPU"))


@pytest.fixture(autouse=True, scope="session")
def _brief_timings(tmp_path_factory):
    """No test judges a speed, downloads a backbone unasked, or leaves notes in the real cache."""
    cache = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("acatool.jobs.delivery.SECONDS", 0.01)
        patch.setattr("acatool.deploy.quantise.SECONDS", 0.01)
        patch.setattr("acatool.deploy.latency.BURST_SECONDS", 0.001)
        patch.setattr("acatool.training.timing.TIMED_SECONDS", 0.01)
        patch.setattr("os.fsync", lambda _: None)  # no test cuts the power
        patch.setattr("acatool.budget.backbones.SHORTLIST", [])
        patch.setattr("acatool.store.model.cache_folder", lambda: cache)
        yield


SAVE_FIGURE = Figure.savefig
RENDER_PLOTS = ("reports", "draw", "stochastic", "test_docs.py")


@cache
def _blank_picture(kind):
    SAVE_FIGURE(Figure((4, 3)), file := io.BytesIO(), format=kind)
    return file.getvalue()


@pytest.fixture(autouse=True, scope="module")
def _plots_are_rendered_only_where_they_are_read(request):
    """Elsewhere they are drawn on their axes only, since their layout takes most of the time."""
    with pytest.MonkeyPatch.context() as patch:
        if not set(RENDER_PLOTS) & set(request.path.parts[len(ROOT.parts) :]):
            blank = lambda _, file, format, **__: file.write(_blank_picture(format))  # noqa: E731
            patch.setattr(Figure, "savefig", blank)
        yield


@pytest.fixture(autouse=True)
def _own_folder_and_seed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_registrations_are_left():
    yield
    forget_registrations()
    PLUGIN_FILES.clear()


@pytest.fixture(params=["kernel", "torch"])
def either_path(request, monkeypatch):
    """The compiled CPU kernel, and the torch layers that serve GPUs and stand in for it."""
    if request.param == "torch":
        monkeypatch.setattr("acatool.kernels.compiler.kernels_for", lambda _: None)
    else:
        require_kernel()


@dataclass
class Answer:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    def call(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([part for each in arguments for part in _parts(each)])
        return Answer(stop.value.code, *capsys.readouterr())

    return call


def _parts(argument):
    return argument.split() if isinstance(argument, str) else [str(argument)]


@pytest.fixture(scope="session")
def small_data(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "blobs.npz"
    (images, labels), (test_images, test_labels) = blobs(48), blobs(21, seed=1)
    np.savez(path, x_train=images, y_train=labels, x_test=test_images, y_test=test_labels)
    return path


@pytest.fixture
def tiny(small_data):
    """The options of a run that takes about a second."""
    return {**TINY, "data": small_data}


@pytest.fixture(scope="session")
def whole_run(small_data, tmp_path_factory):
    """One finished `run`. Tests only read it."""
    options = {**TINY, "epochs": 8, "search_epochs": 3, "settings": {"search.channels": 4}}
    return acatool.run(**options, data=small_data, out=tmp_path_factory.mktemp("whole") / "run")


@pytest.fixture(scope="session")
def browser():
    driver = shutil.which("chromedriver")
    if driver is None:
        pytest.skip("needs Chromium")
    options = webdriver.ChromeOptions()
    flags = ("--headless", "--no-sandbox", "--disable-dev-shm-usage")
    for flag in (*flags, "--disable-background-networking", "--disable-component-update"):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        yield chrome
