import pytest
from support.hosts import two_hosts


@pytest.fixture
def hosts(tmp_path):
    with two_hosts(tmp_path) as both:
        yield both
