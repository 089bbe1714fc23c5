"""Writes Mach-1 packs of random weights. Any bits are a valid trellis, so nothing has to be encoded."""

import itertools
import json
from pathlib import Path

import numpy as np

from .network import layer_shapes, random_weight, write_settings
from .tensors import STORAGE, Tensor, Tensors, save_tensors

WHOLE_CODEC = "canon_rht_bitshift_trellis_intlattice"
BLOCK_CODEC = "mach_block_rht_bitshift_trellis_v1"
CODED = ("_proj.weight", "in_proj_qkv.weight", "in_proj_z.weight")
Random = np.random.Generator


def padded(size: int, codec: str) -> int:
    return -(-size // 64) * 64 if codec == BLOCK_CODEC else max(16, 1 << (size - 1).bit_length())


def bits(rng: Random, dtype: str, *shape: int) -> Tensor:
    storage = np.dtype(STORAGE[dtype])
    return Tensor(
        dtype, np.frombuffer(rng.bytes(int(np.prod(shape)) * storage.itemsize), storage).reshape(shape)
    )


def signed(rng: Random, spread: float, *shape: int) -> np.ndarray:
    return rng.choice([-1, 1], shape) * rng.uniform(1 - spread, 1 + spread, shape)


def row_runs(rows: int, count: int) -> list[tuple[int, int]]:
    return list(itertools.pairwise(rows * i // count for i in range(count + 1)))


def codebook(rng: Random, shape: tuple, deviation: float, low: int, high: int, lattice: bool) -> Tensors:
    values = np.clip(rng.normal(0, deviation, shape), low, high)
    values[0, :2] = low, high
    return {"tlut": Tensor.of((np.rint(values) if lattice else values) / deviation, "F32")}


def spine_matrix(rng: Random, name: str, m: int, n: int, codec: str) -> Tensors:
    spread, dtype = (0.3, "F16") if codec == BLOCK_CODEC else (0, "I8")
    return {
        f"{name}|trellis": bits(rng, "I16", m * n // 256, 64),
        f"{name}|SU": Tensor.of(signed(rng, spread, n), dtype),
        f"{name}|SV": Tensor.of(signed(rng, spread, m), dtype),
        f"{name}|Wscale": Tensor.of([n**-0.5], "F32"),
    }


def expert_chunks(rng: Random, config: dict) -> Tensors:
    hidden, width = (padded(config[key], WHOLE_CODEC) for key in ("hidden_size", "moe_intermediate_size"))
    tensors = {}
    for first in range(0, config["num_experts"], 32):
        count = min(32, config["num_experts"] - first)
        for part, (m, n) in {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}.items():
            stem = f"e{first}.{part}"
            tensors[f"{stem}.trellis"] = bits(rng, "I16", count, m * n // 256, 24)
            tensors[f"{stem}.su"] = Tensor.of(signed(rng, 0.3, count, n), "F16")
            tensors[f"{stem}.sv"] = Tensor.of(signed(rng, 0.3, count, m) / np.sqrt(n), "F16")
            tensors[f"{stem}.wave_gamma"] = Tensor.of(rng.uniform(0.5, 1.5, (count, (m + n) // 16)), "F16")
    return tensors


def write_experts(rng: Random, folder: Path, config: dict, lattice: bool, alike: bool) -> None:
    save_tensors(folder / "codebook.safetensors", codebook(rng, (32768, 8), 1.5, -5, 4, lattice))
    codec = {
        "container": "trained_susv_wave_gamma_chunked_v1",
        "cb_params": {"K": 1.5, "L": 16, "V": 8, "tlut_bits": 15, "td_x": 16, "td_y": 16},
        "ne_tier": {"codec": WHOLE_CODEC},
    }
    (folder / "codec.json").write_text(json.dumps(codec))
    for layer in range(config["num_hidden_layers"]):
        file = folder / f"L{layer:02}.safetensors"
        if alike and layer:
            file.symlink_to("L00.safetensors")
        else:
            save_tensors(file, expert_chunks(rng, config), {"fields": "wave_gamma"})


def write_head(rng: Random, folder: Path, vocab: int, hidden: int, files: int, protected: int) -> None:
    for i, (first, end) in enumerate(row_runs(vocab, files)):
        stem, rows = f"LMHEADCHUNK:{first}:{end}", end - first
        scales = rng.uniform(0.15, 0.3, (rows, hidden // 64)) / np.sqrt(hidden)
        tensors = {
            f"{stem}|qp": bits(rng, "U8", rows, hidden * 5 // 8),
            f"{stem}|gscale": Tensor.of(scales, "F16"),
        }
        if protected and i != 1:
            chosen = [rows - 1, 0, *rng.permutation(np.arange(1, rows - 1))][:protected]
            tensors[f"{stem}|prot_rows"] = Tensor.of(chosen, "I32")
            tensors[f"{stem}|prot_dense"] = Tensor.of(
                rng.normal(0, 2 / np.sqrt(hidden), (protected, hidden)), "BF16"
            )
        save_tensors(folder / f"head_c{i}of{files}.safetensors", tensors)


def int4_embedding(rng: Random, vocab: int, hidden: int) -> Tensors:
    cells = vocab * hidden
    exceptions = np.unique([0, hidden - 1, hidden, cells - 1, *rng.integers(0, cells, vocab)])
    low, high = rng.uniform(1, 2, (2, vocab, hidden // 64))
    high[1] = -low[1]  # a row of empty ranges
    return {
        "q_packed": bits(rng, "U8", vocab, hidden // 2),
        "mn": Tensor.of(-low, "F16"),
        "mx": Tensor.of(high, "F16"),
        "exc_idx": Tensor.of(exceptions, "I32"),
        "exc_bits": Tensor("U16", Tensor.of(rng.normal(0, 2, len(exceptions)), "BF16").stored),
    }


def lut4_embedding(rng: Random, vocab: int, hidden: int) -> Tensors:
    tensors = {}
    for (first, end), group in zip(row_runs(vocab, 3), (32, 64, hidden), strict=True):
        stem, rows = f"embed:table:{first}:{end}", end - first
        tensors[f"{stem}.codes"] = bits(rng, "U8", rows, hidden // 2)
        tensors[f"{stem}.lut"] = Tensor.of(rng.standard_normal((rows * hidden // group, 16)), "BF16")
    return tensors


def write_pack(
    folder: Path,
    config: dict,
    *,
    codec: str = WHOLE_CODEC,
    lattice: bool = True,
    protected_rows: int = 0,
    embedding: str = "int4",
    head_files: int = 8,
    multimodal: bool = True,
    alike_experts: bool = False,
    seed: int = 0,
) -> Path:
    """With WHOLE_CODEC, the published layout; with BLOCK_CODEC, that of `mach convert`. Sizes in `config`
    that do not suit the codec are padded, but hidden_size must be a multiple of 64.

    `protected_rows` is the count, out of order, in every head file but the second. `embedding` is "int4", or
    "lut4" for the second embedding file; a tied model gets neither. Without `lattice`, no unit fits a
    codebook. With `alike_experts`, all layers link to one file of experts."""
    rng = np.random.default_rng(seed)
    prefix = write_settings(folder, config, multimodal and config["model_type"].startswith("qwen3_5"))
    packed, vocab, hidden = folder / "packed", config["vocab_size"], config["hidden_size"]
    chunked = "num_experts" in config and codec == WHOLE_CODEC

    extras = {f"{prefix}norm.weight": random_weight(rng, config, "norm.weight", (hidden,))}
    for layer in range(config["num_hidden_layers"]):
        tensors, dims = {}, {}
        for stem, shape in layer_shapes(config, layer).items():
            name = f"{prefix}layers.{layer}.{stem}"
            if not stem.endswith(CODED):
                extras[name] = random_weight(rng, config, name, shape)
            elif not (chunked and stem.startswith("mlp.experts.")):
                m, n = (padded(size, codec) for size in shape)
                dims[name] = [*shape, m, n]
                tensors |= spine_matrix(rng, name, m, n, codec)
        save_tensors(
            packed / f"ne/L{layer:02}.safetensors", tensors, {"codec": codec, "dims": json.dumps(dims)}
        )
    save_tensors(folder / "extras.safetensors", {name: Tensor.of(x, "BF16") for name, x in extras.items()})
    save_tensors(packed / "ne/tlut.safetensors", codebook(rng, (512, 2), 10, -32, 31, lattice))

    if chunked:
        write_experts(rng, packed / "experts", config, lattice, alike_experts)
    write_head(rng, packed / "head", vocab, hidden, head_files, protected_rows)
    if not config.get("tie_word_embeddings"):
        name, make = {"int4": ("embed_int4", int4_embedding), "lut4": ("embed_packed", lut4_embedding)}[
            embedding
        ]
        save_tensors(packed / f"ne/{name}.safetensors", make(rng, vocab, hidden))
    return folder
