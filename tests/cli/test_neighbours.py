import os
import sys

import pytest

from acatool.cli import neighbours


@pytest.mark.parametrize(
    ("share", "given", "expected"),
    [(0.6, None, "passive"), (0.98, None, None), (0.6, "active", "active")],
)
def test_threads_sleep_only_on_a_busy_machine(share, given, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", {"OMP_WAIT_POLICY": given} if given else {})
    monkeypatch.delitem(sys.modules, "torch")
    monkeypatch.setattr(neighbours, "share_of_cores", lambda: share)
    neighbours.share_busy_cores()
    assert os.environ.get("OMP_WAIT_POLICY") == expected
