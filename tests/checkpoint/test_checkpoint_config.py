"""config.json and generation_config.json: spellings, defaults and refusals."""

import json

import numpy as np
import pytest
from checkpoint_driver import FORMAT, UNSUPPORTED, assert_refused, edit_json, least_config, open_model

from support import ARCHITECTURES, write_plain

LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 256,
}
WAVES = 500.0 ** -(np.arange(8) / 8)
KEPT = np.clip((256 * WAVES / (2 * np.pi) - 1) / 3, 0, 1)
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
SLOWED = np.clip(np.arange(8) / 5, 0, 1)  # pair 0.3 turns 32 times in 256 positions, and pair 4.8 once
ROPES = {
    "absent": ({}, 10000.0 ** -(np.arange(8) / 8)),
    "old": ({"rope_theta": 500, "rope_scaling": {}}, WAVES),
    "new": ({"rope_theta": 7, "rope_parameters": {"rope_theta": 500.0}}, WAVES),
    "by layer type": ({"rope_parameters": {"full_attention": {"rope_theta": 500.0}}}, WAVES),
    "old linear": ({"rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 4.0}}, WAVES / 4),
    "new linear": ({"rope_parameters": {"rope_theta": 500, "rope_type": "linear", "factor": 4.0}}, WAVES / 4),
    "yarn": ({"rope_theta": 500, "rope_scaling": YARN}, WAVES * (1 - SLOWED + SLOWED / 4)),
    "both": (
        {"rope_theta": 500, "rope_scaling": YARN, "rope_parameters": {"rope_theta": 500}},
        WAVES * (1 - SLOWED + SLOWED / 4),
    ),
    "llama3": (
        {"rope_theta": 500, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
        WAVES * (KEPT + (1 - KEPT) / 8),
    ),
}


@pytest.mark.parametrize("spelling", ROPES)
def test_rope(build, tmp_path, spelling):
    settings, expected = ROPES[spelling]
    write_plain(tmp_path, least_config("llama", **{"rope_parameters": None} | settings))
    np.testing.assert_allclose(open_model(build, tmp_path).rope, expected, rtol=1e-6)


@pytest.mark.parametrize(("stated", "context"), [(1023, 1024), (1025, 1025)])
def test_yarn_lengthens_the_context(build, tmp_path, stated, context):
    write_plain(tmp_path, least_config("qwen3", rope_scaling=YARN, max_position_embeddings=stated))
    assert open_model(build, tmp_path).max_positions == context


@pytest.mark.parametrize(("share", "turning"), [(None, 4), (0.5, 8), (1, 16)])
def test_partial_rotation(build, tmp_path, share, turning):
    write_plain(tmp_path, least_config("qwen3_5", rope_parameters=None, partial_rotary_factor=share))
    assert open_model(build, tmp_path).rotary_dim == turning


def test_llama_derives_its_heads(build, tmp_path):
    config = least_config("llama", head_dim=None, num_key_value_heads=None, max_position_embeddings=None)
    model = open_model(build, write_plain(tmp_path, config))
    assert (model.head_dim, model.kv_heads, model.max_positions) == (16, 4, 2048)


def test_layer_types_win_over_the_interval(build, tmp_path):
    types = ["full_attention", "full_attention", "linear_attention"]
    model = open_model(
        build, write_plain(tmp_path, least_config("qwen3_5", num_hidden_layers=3, layer_types=types))
    )
    assert (model.attention_layers, model.deltanet_layers, model.mixer_indices) == (2, 1, [0, 1, 0])


def test_harmless_settings_pass(build, tmp_path):
    settings = {"sliding_window": 32, "use_sliding_window": False, "hidden_act": "swish"}
    write_plain(tmp_path, least_config("qwen3", max_position_embeddings=10**9, **settings))
    edit_json(tmp_path / "config.json", hidden_size=64.0)
    assert open_model(build, tmp_path).max_positions == 1 << 24


@pytest.mark.parametrize(
    ("architecture", "change", "status", "word"),
    [
        ("llama", {"model_type": "mistral"}, UNSUPPORTED, "mistral"),
        ("llama", {"model_type": "mixtral"}, UNSUPPORTED, "mixtral"),
        ("qwen3_moe", {"norm_topk_prob": False}, UNSUPPORTED, "norm_topk_prob"),
        ("qwen3_moe", {"norm_topk_prob": None}, UNSUPPORTED, "norm_topk_prob"),
        ("qwen3_moe", {"mlp_only_layers": ["0"]}, FORMAT, "mlp_only_layers"),
        ("llama", {"model_type": None}, FORMAT, "model_type is missing"),
        ("llama", {"attention_bias": True}, UNSUPPORTED, "attention_bias"),
        ("llama", {"mlp_bias": True}, UNSUPPORTED, "mlp_bias"),
        ("llama", {"hidden_act": "gelu"}, UNSUPPORTED, "gelu"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, UNSUPPORTED, "awq"),
        ("llama", {"quantization": {"bits": 4}, "quantization_config": {"bits": 4}}, UNSUPPORTED, "MLX"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, UNSUPPORTED, "download the original"),
        (
            "llama",
            {"rope_scaling": {"type": "yarn", "factor": 4, "mscale_all_dim": 1}},
            UNSUPPORTED,
            "mscale",
        ),
        ("llama", {"rope_parameters": {"rope_type": "dynamic"}}, UNSUPPORTED, "dynamic"),
        ("llama", {"rope_scaling": {"type": "linear"}}, FORMAT, "factor is missing"),
        (
            "qwen2",
            {"rope_scaling": YARN, "rope_parameters": {"rope_theta": 1e6}},
            FORMAT,
            "hides the rope_theta",
        ),
        ("llama", {"rope_scaling": "linear"}, FORMAT, "rope_scaling"),
        ("llama", {"partial_rotary_factor": 0.5}, UNSUPPORTED, "partial_rotary_factor"),
        ("llama", {"head_dim": 512}, UNSUPPORTED, "head_dim is 512"),
        ("llama", {"head_dim": 15}, FORMAT, "head_dim"),
        ("llama", {"hidden_size": None}, FORMAT, "hidden_size is missing"),
        ("llama", {"hidden_size": "64"}, FORMAT, "hidden_size"),
        ("llama", {"hidden_size": 2**32 + 64}, UNSUPPORTED, "hidden_size"),
        ("llama", {"num_attention_heads": 0}, FORMAT, "num_attention_heads"),
        ("llama", {"num_key_value_heads": 3}, FORMAT, "divisor"),
        ("llama", {"rms_norm_eps": -1}, FORMAT, "rms_norm_eps"),
        ("llama", {"tie_word_embeddings": "false"}, FORMAT, "tie_word_embeddings"),
        ("llama", {"layer_types": ["linear_attention"] * 2}, UNSUPPORTED, "linear_attention"),
        ("qwen3", {"use_sliding_window": True}, UNSUPPORTED, "use_sliding_window"),
        ("qwen3", {"layer_types": ["full_attention", "sliding_attention"]}, UNSUPPORTED, "sliding_attention"),
        ("qwen3", {"layer_types": ["full_attention"]}, FORMAT, "layer_types"),
        ("qwen3_5", {"linear_conv_kernel_dim": 3}, UNSUPPORTED, "linear_conv_kernel_dim"),
        ("qwen3_5", {"linear_value_head_dim": 257}, UNSUPPORTED, "linear_value_head_dim"),
        ("qwen3_5", {"linear_num_key_heads": 3}, FORMAT, "divisor"),
        ("qwen3_5", {"num_attention_heads": 256, "head_dim": 256}, UNSUPPORTED, "131072"),
        ("qwen3_5_moe", {"num_experts": 513}, UNSUPPORTED, "num_experts"),
        ("qwen3_5_moe", {"num_experts_per_tok": 4}, FORMAT, "num_experts_per_tok"),
        ("qwen3_5_moe", {"mlp_only_layers": [0]}, UNSUPPORTED, "mlp_only_layers"),
        ("qwen3_5_moe", {"norm_topk_prob": False}, UNSUPPORTED, "norm_topk_prob"),
    ],
)
def test_refusals(build, tmp_path, architecture, change, status, word):
    (tmp_path / "config.json").write_text(json.dumps(least_config(architecture, **change)))
    assert_refused(build, tmp_path, status, "config.json", word)


NEUTRAL = {
    "temperature": 1,
    "top_k": 0,
    "top_p": 1,
    "min_p": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
}
STATED = {"temperature": 0.5, "top_k": 7, "top_p": 0.75, "min_p": 0.125, "repetition_penalty": 1.25}


@pytest.mark.parametrize(
    ("advice", "expected"),
    [
        (None, {"end_tokens": [5], "top_k": 20, "top_p": pytest.approx(0.95)}),
        ({"temperature": None, "top_k": -1}, {}),
        ({"do_sample": False, "temperature": 0.7}, {"temperature": 0}),
        (STATED, STATED),
        ({"eos_token_id": [9, 5, 9, 48, -1]}, {"end_tokens": [9, 5]}),
    ],
)
def test_generation_defaults(build, tmp_path, advice, expected):
    write_plain(tmp_path, least_config("qwen3_5", eos_token_id=5), multimodal=True)
    (tmp_path / "generation_config.json").unlink()
    if advice is not None:
        (tmp_path / "generation_config.json").write_text(json.dumps(advice))
    assert vars(open_model(build, tmp_path)).items() >= (NEUTRAL | expected).items()


@pytest.mark.parametrize(
    ("key", "value", "status"),
    [
        ("temperature", -1, FORMAT),
        ("top_p", "0.9", FORMAT),
        ("repetition_penalty", 0, FORMAT),
        ("eos_token_id", "</s>", FORMAT),
        ("eos_token_id", list(range(17)), UNSUPPORTED),
    ],
)
def test_bad_generation_defaults(build, tmp_path, key, value, status):
    write_plain(tmp_path, least_config("llama"))
    edit_json(tmp_path / "generation_config.json", **{key: value})
    assert_refused(build, tmp_path, status, "generation_config.json", key)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("architecture", "spelling"),
    [(name, "absent") for name in ARCHITECTURES]
    + [("llama", name) for name in ROPES if name != "by layer type"],
)
def test_defaults_and_rope_are_those_of_transformers(build, tmp_path, architecture, spelling):
    import torch
    import transformers

    bare = {"rope_parameters": None, "rms_norm_eps": None, "max_position_embeddings": None}
    write_plain(tmp_path, least_config(architecture, **bare | ROPES[spelling][0]))
    ours, config = open_model(build, tmp_path), transformers.AutoConfig.from_pretrained(tmp_path)
    with torch.device("meta"):
        rotary = type(transformers.AutoModel.from_config(config).rotary_emb)
    np.testing.assert_allclose(ours.rope, rotary(config).inv_freq.numpy(), rtol=3e-7)
    assert ours.max_positions == config.max_position_embeddings
    assert ours.norm_eps == np.float32(config.rms_norm_eps)
