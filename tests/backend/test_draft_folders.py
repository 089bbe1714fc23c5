"""Drafts as they are published: the reference back end against numpy, and the errors for unfit ones."""

import json
import subprocess

import numpy as np
import pytest

from support import Tensor, dense_weights, edit_tensors, save_tensors, small_config, write_plain
from support.network import layer_shapes, random_weight

NOT_FOUND, FORMAT, UNSUPPORTED = 2, 3, 4
HIDDEN, AUX_LAYERS, MASK, BLOCK, WINDOW = 128, [0, 2], 1000, 12, 9
TARGET = small_config("qwen3", num_hidden_layers=3)
YARN = {"type": "yarn", "factor": 64.0, "original_max_position_embeddings": 4096}
OWN = {"mask_token_id": MASK, "target_layer_ids": AUX_LAYERS}
DFLASH2 = {"conv_kernel_size": 16, "conv_group_size": 16, "selector_rank": 1024, "selector_top_k": 20}
COMMON = small_config(
    "qwen3", architectures=["DFlashDraftModel"], head_dim=128, num_target_layers=3, rope_parameters=None
)
FIRST = COMMON | {
    "block_size": BLOCK,
    "dflash_config": OWN,
    "layer_types": ["full_attention"] * 2,
    "sliding_window": None,
    "rope_theta": 1e7,
    "rope_scaling": YARN,
}
SECOND = COMMON | {
    "dflash_config": OWN | {"block_size": BLOCK},
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": WINDOW,
    "use_sliding_window": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7},
}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return write_plain(tmp_path_factory.mktemp("target"), TARGET)


def write_draft(folder, config):
    shapes = {
        "fc.weight": (HIDDEN, len(AUX_LAYERS) * HIDDEN),
        "hidden_norm.weight": (HIDDEN,),
        "norm.weight": (HIDDEN,),
    }
    for layer in range(2):
        shapes |= {f"layers.{layer}.{name}": shape for name, shape in layer_shapes(COMMON, layer).items()}
    rng = np.random.default_rng(1)
    tensors = {
        name: Tensor.of(random_weight(rng, COMMON, name, shape), "BF16") for name, shape in shapes.items()
    }
    save_tensors(folder / "model.safetensors", tensors)
    (folder / "config.json").write_text(json.dumps(config))
    return {name: tensor.floats() for name, tensor in tensors.items()}


def run_driver(build, target, draft, tokens):
    command = [build / "tests/backend/draft_driver", target, draft, *map(str, tokens)]
    return subprocess.run(command, capture_output=True, timeout=60)


def norm(x, weight):
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-6) * weight


def waves(dim, theta, yarn=False):
    """Complex factors [position, 1, dim / 2]. YaRN's are those published for YARN at 128 and 1e7."""
    pair = np.arange(dim // 2)
    slowed = np.clip((pair - 11) / (26 - 11), 0, 1) * yarn
    frequency = theta ** (-2 * pair / dim) * (1 - slowed + slowed / 64)
    return (1.4158883 if yarn else 1) * np.exp(1j * np.arange(256)[:, None, None] * frequency)


def layer_forward(weights, stem, x, context, rope, causal, window):
    """The rows of x follow those of `context`, which only gives keys and values."""

    def w(name):
        return weights[f"{stem}.{name}.weight"]

    def heads(rows, name, first):
        y = (rows @ w(f"self_attn.{name}_proj").T).reshape(len(rows), -1, 2 * rope.shape[-1])
        if name != "v":
            real, imaginary = np.split(norm(y, w(f"self_attn.{name}_norm")), 2, -1)
            rotated = (real + 1j * imaginary) * rope[first : first + len(rows)]
            y = np.concatenate([rotated.real, rotated.imag], -1)
        return y.repeat(4 // y.shape[1], 1)

    u = norm(x, w("input_layernorm"))
    seen = np.vstack([context, u])
    q, k, v = heads(u, "q", len(context)), heads(seen, "k", 0), heads(seen, "v", 0)
    back = np.arange(len(context), len(seen))[:, None] - np.arange(len(seen))
    visible = ((back >= 0) | (not causal)) & (abs(back) < window)
    shares = np.exp(np.einsum("qhd,khd->hqk", q, k) / np.sqrt(q.shape[-1])) * visible
    mixed = np.einsum("hqk,khd->qhd", shares / shares.sum(-1, keepdims=True), v)
    x = x + mixed.reshape(len(x), -1) @ w("self_attn.o_proj").T
    u = norm(x, w("post_attention_layernorm"))
    gate = u @ w("mlp.gate_proj").T
    return x + (gate / (1 + np.exp(-gate)) * (u @ w("mlp.up_proj").T)) @ w("mlp.down_proj").T


def block_logits(target, draft, tokens, yarn, masks, embedding_scale):
    embedding = target["model.embed_tokens.weight"].astype(np.float64)
    x, hidden_states = embedding[tokens[:-1]], []
    for layer in range(3):
        x = layer_forward(target, f"model.layers.{layer}", x, x[:0], waves(64, 1e4), True, np.inf)
        hidden_states.append(x)
    context = norm(
        np.hstack([hidden_states[i] for i in AUX_LAYERS]) @ draft["fc.weight"].T, draft["hidden_norm.weight"]
    )
    x = embedding[[tokens[-1]] + [MASK] * (BLOCK - 1)] * embedding_scale
    for layer, mask in enumerate(masks):
        x = layer_forward(draft, f"layers.{layer}", x, context, waves(128, 1e7, yarn), *mask)
    return norm(x, draft["norm.weight"]) @ target["lm_head.weight"].T


@pytest.mark.parametrize(
    ("config", "masks"),
    [
        (FIRST, [(False, np.inf), (False, np.inf)]),
        (SECOND, [(True, WINDOW), (False, np.inf)]),
        (SECOND | {"architectures": ["Qwen3ForCausalLM"]}, [(True, WINDOW), (False, np.inf)]),
        (
            SECOND | {"input_embedding_scale": 3, "output_multiplier": 1.0, "final_logit_softcapping": 0},
            [(True, WINDOW), (False, np.inf)],
        ),
        (SECOND | {"swa_window_size": WINDOW - 3, "use_swa": False}, [(True, WINDOW - 3), (False, np.inf)]),
        (SECOND | {"is_causal": False}, [(False, WINDOW), (False, np.inf)]),
        (FIRST | {"dflash_config": OWN | {"causal": True}}, [(True, np.inf), (True, np.inf)]),
    ],
)
def test_a_block_is_what_numpy_computes(build, target, tmp_path, config, masks):
    draft = write_draft(tmp_path, config)
    tokens = np.random.default_rng(2).integers(1000, size=124)
    result = run_driver(build, target, tmp_path, tokens)
    assert result.returncode == 0, result
    got = np.frombuffer(result.stdout, np.float32).reshape(BLOCK, -1)
    expected = block_logits(
        dense_weights(target),
        draft,
        tokens,
        "rope_scaling" in config,
        masks,
        config.get("input_embedding_scale", 1),
    )
    assert (np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1)).max() < 1e-4


def assert_refused(build, target, draft, status, words):
    result = run_driver(build, target, draft, [0])
    assert result.returncode == 3, result.stderr
    got, message = result.stdout.decode().split(" ", 1)
    assert words in message and str(draft) in message and "; " in message and "\n" not in message
    assert int(got) == status, message


def own(**changes):
    return {"dflash_config": SECOND["dflash_config"] | changes}


@pytest.mark.parametrize(
    ("changes", "status", "words"),
    [
        ({"architectures": ["DFlash2DraftModel"]}, FORMAT, "conv_kernel_size is missing"),
        (own(selector_rank=256), FORMAT, "conv_kernel_size is missing"),
        (own(**DFLASH2), FORMAT, "no tensor layers.0.attention_conv.kernel_projection.weight"),
        (own(**DFLASH2 | {"conv_group_size": 24}), FORMAT, "conv_group_size is 24"),
        (own(**DFLASH2 | {"conv_kernel_size": 17}), UNSUPPORTED, "conv_kernel_size is 17"),
        (own(**DFLASH2 | {"selector_rank": 1025}), UNSUPPORTED, "selector_rank is 1025"),
        (own(**DFLASH2 | {"selector_top_k": 21}), UNSUPPORTED, "selector_top_k is 21"),
        (own(output_multiplier=0.5), UNSUPPORTED, "output_multiplier"),
        ({"final_logit_softcapping": 30}, UNSUPPORTED, "final_logit_softcapping"),
        ({"logit_scale": 0.5}, UNSUPPORTED, "logit_scale"),
        (own(attention_sink_bias=True), UNSUPPORTED, "attention_sink_bias"),
        (own(sample_from_anchor=True), UNSUPPORTED, "sample_from_anchor"),
        (own(use_aux_hidden_state=False), UNSUPPORTED, "use_aux_hidden_state"),
        (own(use_swa=True), UNSUPPORTED, "use_swa"),
        ({"speculators_config": {}}, UNSUPPORTED, "speculators"),
        ({"architectures": ["LlamaForCausalLMEagle3"], "dflash_config": None}, UNSUPPORTED, "Eagle3"),
        ({"architectures": [], "dflash_config": None}, FORMAT, "target_layer_ids"),
        ({"quantization_config": {"quant_method": "fp8"}}, UNSUPPORTED, "fp8"),
        ({"rope_parameters": {"rope_type": "longrope"}}, UNSUPPORTED, "longrope"),
        ({"hidden_size": 256}, FORMAT, "hidden_size is 256, but the model's is 128"),
        ({"vocab_size": 2048}, FORMAT, "vocab_size is 2048, but the model's is 1024"),
        ({"num_target_layers": 40}, FORMAT, "num_target_layers is 40, but the model's is 3"),
        ({"sliding_window": None}, FORMAT, "sliding_window is missing"),
        ({"num_key_value_heads": 1}, FORMAT, "k_proj.weight has shape [256, 128]"),
        (own(target_layer_ids=[0, 3]), FORMAT, "layers 0 to 2"),
        (own(target_layer_ids=[2, 0]), FORMAT, "ascending"),
        (own(target_layer_ids=[]), FORMAT, "target_layer_ids"),
        (own(target_layer_ids=[0]), FORMAT, "fc.weight has shape"),
        (own(mask_token_id=1024), FORMAT, "mask_token_id is 1024"),
        (own(block_size=1), FORMAT, "block_size is 1"),
        (own(block_size=4.5), FORMAT, "block_size is 4.5"),
        (own(mask_token_id=7.5), FORMAT, "mask_token_id is 7.5"),
    ],
)
def test_an_unfit_config_is_refused(build, target, tmp_path, changes, status, words):
    write_draft(tmp_path, SECOND | changes)
    assert_refused(build, target, tmp_path, status, words)


def test_missing_and_damaged_files_are_named(build, target, tmp_path):
    assert_refused(build, target, tmp_path / "absent", NOT_FOUND, "there is no folder")
    assert_refused(build, target, tmp_path, NOT_FOUND, "config.json is missing")
    write_draft(tmp_path, SECOND)
    file = tmp_path / "model.safetensors"
    with edit_tensors(file) as (tensors, _):
        del tensors["hidden_norm.weight"]
    assert_refused(build, target, tmp_path, FORMAT, "no tensor hidden_norm.weight")
    file.write_bytes(file.read_bytes()[:-100])
    assert_refused(build, target, tmp_path, FORMAT, "model.safetensors")
    file.unlink()
    assert_refused(build, target, tmp_path, NOT_FOUND, "model.safetensors is missing")
    (tmp_path / "draft.gguf").touch()
    assert_refused(build, target, tmp_path, UNSUPPORTED, "GGUF")
