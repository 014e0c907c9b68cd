import pytest

from tests.distributed.processes import processes


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    with processes(2, tmp_path_factory.mktemp("pair")) as running:
        yield running
