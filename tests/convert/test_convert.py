"""`mach convert` without calibration. Packs are read back by the tests' own numpy decoder."""

import json
import math
import os
import resource
import shutil
import signal
import subprocess
from contextlib import contextmanager

import numpy as np
import pytest
from safetensors import safe_open

from convert.commands import QUICK, complaint, mach, packed
from hub.mock_hub import MODEL, MockHub, User, read_folder
from server.serving import COMPLETIONS, FIXTURES, PATIENCE, Server, environment
from support import (
    ARCHITECTURES,
    BLOCK_CODEC,
    TINY_PACK,
    WHOLE_CODEC,
    Tensor,
    dense_weights,
    edit_tensors,
    load_tensors,
    save_tensors,
    small_config,
    write_plain,
)
from support.dense import int4_weights, lut4_weights
from support.network import HEAD, layer_shapes, write_settings

SMALL = small_config("llama")


@pytest.fixture
def convert(build):
    def run(source, out, *flags, **options):
        return mach(build, "convert", source, "--out", out, "--no-calibration", *flags, **options)

    return run


@pytest.fixture
def source(tmp_path):
    return write_plain(tmp_path / "source", SMALL)


def allowed_error(name, config, flags):
    """Relative, squared. The codes give 0.149, 0.0052, 0.0020 and 0.0066, and small matrices scatter."""
    if ".experts." in name and "1.5" in flags:
        return 0.156
    if name.endswith("_proj.weight") or name.endswith(("in_proj_qkv.weight", "in_proj_z.weight")):
        return 0.0058
    if config["hidden_size"] % 64:
        return 0
    if name.endswith("embed_tokens.weight"):
        return 0.0024 if config["tie_word_embeddings"] else 0.007
    return 0.0024 if name == HEAD else 0


def score(build, model):
    tokens = np.random.default_rng(0).integers(0, 748, 8).tolist()
    with Server(build / "mach-serve", model, "--device", "reference", "--context", "64") as server:
        reply = server.post(COMPLETIONS, prompt=tokens, max_tokens=0, echo=True, logprobs=0)
    return reply["choices"][0]["logprobs"]["token_logprobs"][1:]


@pytest.mark.parametrize(
    ("architecture", "changes", "storage"),
    [
        *((architecture, {}, {}) for architecture in ARCHITECTURES),
        ("qwen3_5_moe", {"num_hidden_layers": 2}, {"fused_experts": False, "multimodal": True, "shards": 3}),
        ("qwen3_5_moe", {"num_hidden_layers": 1, "num_experts": 33, "moe_intermediate_size": 24}, {}),
        ("qwen3_moe", {"num_hidden_layers": 1, "num_experts": 2, "moe_intermediate_size": 768}, {}),
        ("qwen3", {"tie_word_embeddings": True, "hidden_size": 192, "vocab_size": 1001}, {"dtype": "F16"}),
        ("llama", {"hidden_size": 72, "intermediate_size": 100}, {"dtype": "F32"}),
        ("llama", {"hidden_size": 72, "tie_word_embeddings": True}, {}),
    ],
)
def test_a_pack_holds_its_source_and_is_served(build, convert, tmp_path, architecture, changes, storage):
    config = small_config(architecture, **changes)
    source, out = write_plain(tmp_path / "source", config, **storage), tmp_path / "out"
    flags = ("--expert-bits", "4" if storage.get("shards") else "1.5")
    packed(convert(source, out, *flags))

    before, after = dense_weights(source), dense_weights(out)
    assert before.keys() == after.keys()
    for name, weight in before.items():
        error = np.square(after[name] - weight).sum() / np.square(weight).sum()
        assert error <= allowed_error(name, config, flags), name

    save_tensors(source / "model.safetensors", {name: Tensor.of(x, "F32") for name, x in after.items()})
    assert score(build, out) == pytest.approx(score(build, source), abs=1e-3)


@pytest.mark.parametrize(("width", "stored"), [(200, 256), (512, 512), (513, 768), (768, 768), (769, 1024)])
def test_experts_name_a_codec_only_if_it_saves_padding(convert, tmp_path, width, stored):
    config = small_config(
        "qwen3_moe", num_hidden_layers=1, num_experts=2, moe_intermediate_size=width, hidden_size=64
    )
    packed(convert(write_plain(tmp_path / "source", config), tmp_path / "out", "--expert-bits", "1.5"))
    tensors, metadata = load_tensors(tmp_path / "out/packed/experts/L00.safetensors")
    assert tensors["e0.down.su"].stored.shape == (2, stored)
    assert ("codec" in metadata) == (stored == 768)


def test_dense_layers_among_experts_need_4_bits(build, convert, tmp_path):
    source = write_plain(
        tmp_path / "source", small_config("qwen3_moe", mlp_only_layers=[0]), fused_experts=False
    )
    assert "layer 0" in complaint(convert(source, tmp_path / "refused", "--expert-bits", "1.5"))
    packed(result := convert(source, tmp_path / "out"))
    assert "layer 0, which is dense; they take 4" in result.stderr
    after = dense_weights(tmp_path / "out")
    save_tensors(source / "model.safetensors", {name: Tensor.of(x, "F32") for name, x in after.items()})
    assert score(build, tmp_path / "out") == pytest.approx(score(build, source), abs=1e-3)


def test_the_layout_of_a_dense_model(convert, source, tmp_path):
    with edit_tensors(source / "model.safetensors", misalign=True) as (tensors, _):
        for name in ("mtp.norm.weight", "model.layers.2.input_layernorm.weight"):
            tensors[name] = Tensor.of(np.ones(3), "BF16")
    (source / "notes.txt").write_text("mine")
    out = tmp_path / "out"
    packed(convert(source, out))

    copied = {
        "config.json",
        "generation_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "chat_template.jinja",
    }
    stems = ["extras", *(f"packed/ne/{name}" for name in ("L00", "L01", "tlut", "embed_int4"))]
    stems += [f"packed/head/head_c{i}of8" for i in range(8)]
    assert set(read_folder(out)) == copied | {f"{stem}.safetensors" for stem in stems}
    assert all((out / name).read_bytes() == (source / name).read_bytes() for name in copied)
    assert not list(out.glob(".*"))

    opened = {stem: safe_open(out / f"{stem}.safetensors", "np") for stem in stems}  # the format's own checks
    assert len(opened["extras"].keys()) == 5
    metadata = opened["packed/ne/L01"].metadata()
    assert metadata["codec"] == BLOCK_CODEC
    assert json.loads(metadata["dims"])["model.layers.1.mlp.up_proj.weight"] == [192, 128, 192, 128]
    assert np.array_equal(dense_weights(out)[HEAD][:32], dense_weights(source)[HEAD][:32])


def test_a_model_with_experts_takes_the_published_layout(build, convert, tmp_path):
    fixture = FIXTURES / "tiny-multimodal"
    settings = json.loads((fixture / "config.json").read_text())
    settings["text_config"] |= {
        "num_hidden_layers": 1,
        "num_experts": 8,
        "layer_types": ["full_attention"],
        "tie_word_embeddings": True,
    }
    source, out = write_plain(tmp_path / "source", settings["text_config"], multimodal=True), tmp_path / "out"
    (source / "config.json").write_text(json.dumps(settings | {"tie_word_embeddings": True}))
    shutil.copy(fixture / "preprocessor_config.json", source)
    tower = load_tensors(fixture / "vision.safetensors")[0]
    with edit_tensors(source / "model.safetensors") as (tensors, _):
        tensors |= tower
    packed(convert(source, out, "--expert-bits", "1.5"))

    files = {name for name in read_folder(out) if "/" in name and "head_c" not in name}
    assert files == {
        *(f"packed/ne/{stem}.safetensors" for stem in ("L00", "tlut", "embed_int4", "embed_packed")),
        *(f"packed/experts/{name}" for name in ("L00.safetensors", "codebook.safetensors", "codec.json")),
        "goldens/L0_e0_fp32.safetensors",
    }
    assert (out / "preprocessor_config.json").is_file()
    copied = load_tensors(out / "vision.safetensors")[0]
    assert copied.keys() == tower.keys() and all(
        np.array_equal(copied[k].stored, tower[k].stored) for k in tower
    )

    spine, metadata = load_tensors(out / "packed/ne/L00.safetensors")
    signs = [tensor for name, tensor in spine.items() if name.endswith(("|SU", "|SV"))]
    assert metadata["codec"] == WHOLE_CODEC
    assert json.loads(metadata["cb_params"])["decode_mode"] == "quantlut_sym"
    assert all(tensor.dtype == "I8" and set(tensor.stored.tolist()) == {-1, 1} for tensor in signs)
    experts = safe_open(out / "packed/experts/L00.safetensors", "np")
    assert "wave_gamma" in experts.metadata()["fields"]
    assert experts.get_tensor("e0.down.trellis").shape[2] == 24

    tables, metadata = load_tensors(out / "packed/ne/embed_packed.safetensors")
    stem = f"EMBEDCHUNK:0:{settings['text_config']['vocab_size']}"
    assert {name: t.dtype for name, t in tables.items()} == {f"{stem}.lut": "BF16", f"{stem}.codes": "U8"}
    assert 2 * tables[f"{stem}.codes"].stored.size == int(metadata["group"]) * len(
        tables[f"{stem}.lut"].stored
    )
    steps = int4_weights(load_tensors(out / "packed/ne/embed_int4.safetensors")[0])
    np.testing.assert_allclose(lut4_weights(tables), steps, rtol=2**-8, atol=1e-7)

    weights = dense_weights(out)
    for part, golden in load_tensors(out / "goldens/L0_e0_fp32.safetensors")[0].items():
        expected = weights[f"model.language_model.layers.0.mlp.experts.0.{part}_proj.weight"]
        np.testing.assert_allclose(golden.floats(), expected, atol=1e-5)
    assert mach(build, "check", out).returncode == 0

    question = ("--prompt", "?", "--max-tokens", "1", "--device", "cpu", "--max-image-tokens", "64")
    seen = mach(build, "run", out, "--image", FIXTURES / "expected/image.png", *question)
    assert seen.returncode == 0, seen.stderr


def test_a_tower_that_is_of_no_use_gets_a_warning(convert, source, tmp_path):
    (source / "vision.safetensors").write_bytes(b"\x08")
    result = convert(source, tmp_path / "out")
    packed(result)
    assert "will take no images" in result.stderr and "vision.safetensors" in result.stderr


def test_a_pack_that_the_original_cannot_run_has_nothing_for_it(build, tmp_path):
    """The one table is not refitted either, which would spoil it as the embedding."""
    config = small_config("granitemoe", num_hidden_layers=1, num_local_experts=4, tie_word_embeddings=True)
    source, out = write_plain(tmp_path / "source", config), tmp_path / "out"
    packed(mach(build, "convert", source, "--out", out, "--expert-bits", "1.5", *QUICK))
    assert not [name for name in read_folder(out) if "embed" in name or "goldens" in name]
    table, coded = (dense_weights(folder)["model.embed_tokens.weight"] for folder in (source, out))
    assert np.linalg.norm(coded - table) < 0.06 * np.linalg.norm(table)


@pytest.mark.parametrize("same", [True, False])
def test_a_tied_table_is_stored_once_unless_the_head_differs(convert, tmp_path, same):
    source = write_plain(tmp_path / "source", SMALL | {"tie_word_embeddings": True})
    with edit_tensors(source / "model.safetensors") as (tensors, _):
        table = tensors["model.embed_tokens.weight"]
        tensors[HEAD] = table if same else Tensor.of(-table.floats(), "BF16")
    packed(convert(source, tmp_path / "out"))
    assert (tmp_path / "out/packed/ne/embed_int4.safetensors").exists() != same


@pytest.mark.parametrize("out", ["new/deep/été 100%s/", "empty", "link", "empty/.", "source/pack"])
def test_any_new_or_empty_folder_will_do(convert, source, tmp_path, out):
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to("empty")
    packed(convert(source, out, cwd=tmp_path))
    assert (tmp_path / out / "config.json").is_file()


def test_a_repository_is_downloaded_unless_it_is_packed(build, source, tmp_path):
    with MockHub(read_folder(TINY_PACK)) as hub:
        assert "already packed" in User(build, tmp_path, hub.url).fail("convert", MODEL, "--out", "out")
        assert not [name for name in hub.downloads() if name.endswith(".safetensors")]
    (home := tmp_path / "home").mkdir()
    with MockHub(read_folder(source)) as hub:
        User(build, home, hub.url).run("convert", MODEL, "--out", "out", "--no-calibration")
    assert not (home / "out/config.json").is_symlink()
    assert (home / "out/config.json").read_bytes() == (source / "config.json").read_bytes()


def test_nothing_of_the_users_is_replaced(convert, source, tmp_path):
    (tmp_path / "dangling").symlink_to("nowhere")
    before = read_folder(tmp_path)
    assert "is not empty" in complaint(convert(source, source))
    assert "is not a folder" in complaint(convert(source, source / "config.json"))
    assert "is not a folder" in complaint(convert(source, tmp_path / "dangling"))
    assert "cannot create the folder" in complaint(convert(source, source / "config.json/pack"))
    assert read_folder(tmp_path) == before


def test_the_wrong_input_is_refused(build, convert, source, tmp_path):
    out = tmp_path / "out"
    assert "already packed" in complaint(convert(TINY_PACK, out))
    assert "--out" in complaint(mach(build, "convert", source), 2)
    assert "contradicts" in complaint(convert(source, out, "--calibration-tokens", "9"), 2)
    (source / "tokenizer.json").unlink()
    assert "tokenizer.json is missing" in complaint(convert(source, out))
    os.truncate(source / "model.safetensors", 100_000)
    assert "cut off" in complaint(convert(source, out))
    (source / "config.json").write_text(json.dumps(SMALL | {"model_type": "mamba"}))
    assert "mamba" in complaint(convert(source, out))
    assert not out.exists()


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("model.layers.1.mlp.shared_expert.down_proj.weight", np.nan, "NaN"),
        ("model.layers.0.mlp.gate.weight", np.inf, "infinity"),
        ("model.layers.1.mlp.experts.gate_up_proj", np.nan, "NaN"),
        ("model.norm.weight", np.nan, "not finite"),
        ("model.embed_tokens.weight", -np.inf, "infinity"),
        (HEAD, 1e30, "beyond"),
    ],
)
@pytest.mark.parametrize("dtype", ["F32", "BF16"])
def test_a_wild_weight_is_refused_by_name(convert, tmp_path, name, value, words, dtype):
    source = write_plain(tmp_path / "source", small_config("qwen3_5_moe", num_hidden_layers=2), dtype=dtype)
    with edit_tensors(source / "model.safetensors") as (tensors, _):
        tensors[name].stored.flat[-1] = Tensor.of([value], dtype).stored[0]
    message = complaint(convert(source, tmp_path / "out"))
    assert name in message and words in message
    assert not (tmp_path / "out").exists()


def limit_file_size():
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))


def test_a_failed_write_leaves_the_folder_empty(convert, source, tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    assert "cannot write" in complaint(convert(source, out, preexec_fn=limit_file_size))
    assert list(out.iterdir()) == []


@contextmanager
def hollow_model(folder, width, layers):
    """A model of zeros in a sparse file, so of any size at no cost."""
    config = small_config("llama", hidden_size=width, intermediate_size=width, num_hidden_layers=layers)
    write_settings(folder, config | {"tie_word_embeddings": True}, multimodal=False)
    shapes = {"embed_tokens.weight": (config["vocab_size"], width), "norm.weight": (width,)}
    for layer in range(layers):
        shapes |= {f"layers.{layer}.{name}": shape for name, shape in layer_shapes(config, layer).items()}
    header, size = {}, 0
    for name, shape in shapes.items():
        start, size = size, size + 2 * math.prod(shape)
        header[f"model.{name}"] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, size]}
    text = json.dumps(header).encode().ljust(1 << 20)
    file = folder / "model.safetensors"
    file.write_bytes(len(text).to_bytes(8, "little") + text)
    try:
        os.truncate(file, 8 + len(text) + size)
        yield folder
    finally:
        file.unlink()


def test_too_little_room_is_refused_before_any_work(convert, tmp_path):
    width = 65536
    layers = 1 + shutil.disk_usage(tmp_path).free // width**2  # a layer packs to 1.5 * width**2 bytes
    if layers > 300:
        pytest.skip("the disk is larger than any model that can be made here")
    with hollow_model(tmp_path / "source", width, layers) as source:
        result = convert(source, tmp_path / "out", preexec_fn=limit_file_size)
    assert "free some space" in complaint(result) and "packing" not in result.stderr
    assert not (tmp_path / "out").exists()


@pytest.fixture
def running(build, tmp_path):
    """A conversion into `out` that has begun, and has a minute's work before it."""
    with hollow_model(tmp_path / "large", 1024, 150) as source:
        command = [build / "mach", "convert", source, "--out", tmp_path / "out", "--threads", "1"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment()) as process:
            try:
                assert process.stderr.readline().startswith("packing ")
                yield process
            finally:
                process.kill()


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_nothing_in_sight(running, tmp_path, ending):
    running.send_signal(ending)
    assert "interrupted" in running.stderr.read().splitlines()[-1]
    assert running.wait(PATIENCE) == 130
    assert {path.name for path in tmp_path.glob("out/*")} <= {".mach-partial"}


def test_a_source_that_is_cut_short_ends_the_conversion(running, tmp_path):
    for file in (tmp_path / "large").glob("*.safetensors"):
        os.truncate(file, 0)
    assert ".safetensors was changed" in running.stderr.read().splitlines()[-1]
    assert running.wait(PATIENCE) == 1
    assert {path.name for path in tmp_path.glob("out/*")} <= {".mach-partial"}


def test_a_folder_is_one_conversions_until_it_dies(convert, running, source, tmp_path):
    out = tmp_path / "out"
    running.send_signal(signal.SIGSTOP)
    assert "another conversion" in complaint(convert(source, out))
    running.kill()
    running.wait(PATIENCE)
    assert [path.name for path in out.iterdir()] == [".mach-partial"]
    packed(convert(source, out))
    assert not list(out.glob(".*"))
