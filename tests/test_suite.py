"""The suite cannot hide a failure behind a skip."""

import shutil
from pathlib import Path

import pytest

from tests.helpers import ROOT, start

SKIPS = """
import pytest

@pytest.mark.parametrize("reason", ["needs a CUDA GPU", "the download failed"])
def test_it(reason):
    pytest.skip(reason)
"""


@pytest.mark.slow
def test_in_ci_an_unexpected_skip_fails(monkeypatch):
    monkeypatch.setenv("CI", "true")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # they take most of the time
    shutil.copy(ROOT / "tests/conftest.py", ".")
    Path("test_skips.py").write_text(SKIPS)
    Path("test_module.py").write_text("import pytest\npytest.importorskip('no_such_module')")
    output, _ = start("-m", "pytest", "--continue-on-collection-errors").communicate()
    assert "1 failed, 1 skipped, 1 error" in output
    assert "the download failed" in output
