"""A mock hub that holds the tiny pack, and Studio for a user who has nothing yet."""

import pytest
from mock_hub import TINY_PACK, MockHub, User, read_folder
from supervising import Studio


@pytest.fixture
def hub():
    with MockHub(read_folder(TINY_PACK)) as server:
        yield server


@pytest.fixture
def user(build, tmp_path, hub):
    return User(build, tmp_path, hub.url)


@pytest.fixture
def studio(user):
    with Studio(user) as running:
        yield running
