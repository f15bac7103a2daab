import pytest

from tests.release import jobs


@pytest.fixture(autouse=True)
def _direct_convolutions():
    with jobs.direct_convolutions():
        yield
