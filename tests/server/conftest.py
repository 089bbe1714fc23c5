"""Servers that the tests share."""

import pytest
from serving import PACK, Script, Server

# Without a cache, no test's usage depends on the tests before it.
SHARED = ("--context", "4096", "--no-prefix-cache")


def pytest_configure(config):
    # The official client says this, and no more, of each call to /v1/completions.
    config.addinivalue_line("filterwarnings", "ignore:deprecated:DeprecationWarning")


@pytest.fixture(scope="module")
def tiny(build):
    """The tiny pack on the reference back end."""
    with Server(build / "mach-serve", PACK, "--device", "reference", *SHARED) as server:
        yield server


@pytest.fixture(scope="module")
def script(build, tmp_path_factory):
    return Script(build, tmp_path_factory.mktemp("script"))


@pytest.fixture(scope="module")
def scripted(script):
    """A server that says what `script` tells it to."""
    with script.serve(*SHARED) as server:
        yield server
