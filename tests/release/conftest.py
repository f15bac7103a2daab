import pytest


@pytest.fixture(autouse=True)
def _direct_convolutions(monkeypatch):
    """As the releases computed them. Winograd's round otherwise, which parts a max pool's ties in
    other ways, and their own twins hold them to the direct ones."""
    monkeypatch.setattr("acatool.nets.fusing._dense_3x3", lambda *_, **__: None)
