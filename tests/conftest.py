"""Fixtures that every Python test shares."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent


@pytest.fixture(scope="session")
def build() -> Path:
    """The folder that holds the binaries under test: $MACH_BUILD, or else build/."""
    folder = Path(os.environ.get("MACH_BUILD", ROOT / "build")).resolve()
    if not folder.is_dir():
        pytest.fail(f"{folder} does not exist; run `make`, or point MACH_BUILD at a build", pytrace=False)
    return folder
