#!/usr/bin/env python3
"""Writes a pack with the 35B geometry and random weights, which can be served: full_size_pack.py DIR

It takes seconds and 1.6 GB, since all layers link to one file of experts. A GPU still holds and reads a copy
for each layer. A CPU does not, so its speed on this pack means nothing. Needs numpy.
"""

import argparse
import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from support import tiny_pack_config, write_pack

LAYERS = 40
TOKENS = 248044
GEOMETRY = {
    "vocab_size": 248320,
    "hidden_size": 2048,
    "num_hidden_layers": LAYERS,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * (LAYERS // 4),
    "num_attention_heads": 16,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "num_experts": 256,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}


def fill_vocabulary(file: Path) -> None:
    """Adds tokens that no text encodes to, so that sampling has the real number to choose from."""
    tokenizer = json.loads(file.read_text(encoding="utf-8"))
    added = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    vocabulary = tokenizer["model"]["vocab"] | added
    tokenizer["model"]["vocab"] = vocabulary | {f"w{i}": i for i in range(len(vocabulary), TOKENS)}
    file.write_text(json.dumps(tokenizer), encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="must not exist yet")
    folder = parser.parse_args().folder
    if folder.exists():
        parser.error(f"{folder} exists; name a new folder")
    write_pack(folder, tiny_pack_config(**GEOMETRY), alike_experts=True)
    fill_vocabulary(folder / "tokenizer.json")


if __name__ == "__main__":
    main()
