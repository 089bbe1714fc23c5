"""Servers that the tests share."""

import shutil
import subprocess

import pytest
from serving import HERE, PACK, Script, Server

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


@pytest.fixture(scope="session")
def javascript(tmp_path_factory):
    """A copy of js/, with the official SDKs installed."""
    if not shutil.which("npm"):
        pytest.skip("the JavaScript SDKs need Node.js and npm")
    folder = tmp_path_factory.mktemp("sdks") / "js"
    shutil.copytree(HERE / "js", folder, ignore=shutil.ignore_patterns("node_modules"))
    subprocess.run(
        ["npm", "ci", "--omit=dev", "--ignore-scripts", "--no-audit", "--prefer-offline"],
        cwd=folder,
        check=True,
    )
    return folder
