import pytest
from grammar_driver import Driver


@pytest.fixture
def driver(build):
    return Driver(build)
