"""A mock hub that holds a small plain checkpoint, and a user whose cache is empty."""

import json
import random

import pytest
from mock_hub import TINY_PACK, MockHub, User

CONFIG = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
    "vocab_size": 256,
}


@pytest.fixture
def hub():
    files = {
        "config.json": json.dumps(CONFIG).encode(),
        "tokenizer.json": (TINY_PACK / "tokenizer.json").read_bytes(),
        "tokenizer_config.json": b"{}",
        "chat_template.jinja": b"",
        "model.safetensors": random.Random(1).randbytes(1_200_000),
    }
    with MockHub(files) as server:
        yield server


@pytest.fixture
def user(build, tmp_path, hub):
    home = tmp_path / "my home é"
    home.mkdir()
    return User(build, home, hub.url)
