"""Whole checkpoints, which hotgemm and transformers must open as the same model."""

import json
import re

import pytest
import random_layers
import torch
from checkpoints import calibrate
from safetensors.torch import load_file, save_file
from support import error
from tiny_models import logits, tiny, transformers

import hotgemm

pytestmark = pytest.mark.filterwarnings("ignore:hotgemm. (This checkpoint|PyTorch still)", "ignore:You passed")

WIDE = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32, "num_key_value_heads": 4}
DEEPSEEK_V4 = {
    **WIDE,
    **dict.fromkeys(["moe_intermediate_size", "q_lora_rank", "o_lora_rank", "head_dim"], 128),
    **dict.fromkeys(["n_routed_experts", "num_experts_per_tok", "o_groups"], 2),
    "num_key_value_heads": 1,
    "layer_types": ["sliding_attention"] * 2,
    "mlp_layer_types": ["moe"] * 2,
    "attn_implementation": "eager",
}


def rewrite(folder, settings, parts_of):
    """Replaces each tensor for which `parts_of` gives others."""
    tensors = {key: each.clone() for key, each in load_file(folder / "model.safetensors").items()}
    for key in list(tensors):
        if parts := parts_of(key, tensors[key].shape):
            del tensors[key]
            tensors |= {name: each.contiguous() for name, each in parts.items()}
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def as_layers(key, write, shape):
    return {key.removesuffix("weight") + part: each for part, each in write(*shape)[0].parts.items()}


def assert_read_alike(folder, formats, config):
    ours = hotgemm.from_pretrained(folder)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)
    held = (getattr(module, name, None) for module in ours.modules() for name in ("weight", "down_proj"))
    assert {each.format for each in held if isinstance(each, hotgemm.QuantizedWeight)} == formats
    assert error(logits(ours), logits(theirs).double()) < 0.04


def test_gpt_oss(tmp_path):
    def blocks_and_scales(key, shape):
        if key.endswith(("gate_up_proj", "down_proj")):
            count, k, n = shape
            parts = random_layers.gpt_oss(count * n, k)[0].parts.items()
            return {key + part.removeprefix("weight"): each.unflatten(0, (count, n)) for part, each in parts}
        return None

    tiny("cpu", "gpt_oss").save_pretrained(tmp_path)
    rewrite(tmp_path, {"quant_method": "mxfp4"}, blocks_and_scales)
    assert_read_alike(tmp_path, {"mxfp4"}, transformers.Mxfp4Config(dequantize=True))


def test_fp8_experts(tmp_path):
    def in_blocks(key, shape):
        return as_layers(key, random_layers.fp8_blocks, shape) if key.endswith("_proj.weight") else None

    tiny("cpu", "qwen3_moe", **WIDE, moe_intermediate_size=128).save_pretrained(tmp_path)
    rewrite(tmp_path, random_layers.fp8_blocks(1, 1)[0].settings, in_blocks)
    assert_read_alike(tmp_path, {"fp8_block"}, transformers.FineGrainedFP8Config(dequantize=True))


def test_deepseek_v4(tmp_path):
    def fp4_or_fp8(key, shape):
        if ".experts." in key:
            return as_layers(key, random_layers.deepseek_fp4, shape)
        if re.search(r"\.(wq_a|wq_b|wkv|wo_a|wo_b|w[123])\.weight", key):
            codes, scales = random_layers.fp8_blocks(*shape)[0].parts.values()
            return {key: codes, key.replace("weight", "scale"): scales.to(torch.float8_e8m0fnu)}
        return None

    tiny("cpu", "deepseek_v4", **DEEPSEEK_V4).save_pretrained(tmp_path)
    try:
        logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    except RuntimeError:
        pytest.skip("this version of transformers, like 5.17, cannot run even the unquantized model in bf16")
    rewrite(tmp_path, random_layers.deepseek_fp4(1, 32)[0].settings, fp4_or_fp8)
    with pytest.warns(UserWarning, match="GroupedLinear was dequantized"):
        assert_read_alike(tmp_path, {"mxfp4", "fp8_block"}, transformers.FineGrainedFP8Config(dequantize=True))


@pytest.mark.parametrize(
    ("preset", "expected_format"),
    [("W4A16", "int4"), ("W8A16", "int8_weight_only"), ("MXFP4A16", "mxfp4"), ("NVFP4A16", "nvfp4")],
)
def test_a_model_that_compressed_tensors_wrote(tmp_path, preset, expected_format):
    library = pytest.importorskip("compressed_tensors")
    model, scheme = (
        tiny("cpu", **WIDE).requires_grad_(False),
        library.quantization.preset_name_to_scheme(preset, ["Linear"]),
    )
    config = library.quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    library.quantization.apply_quantization_config(model, config)
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            calibrate(layer)
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    assert_read_alike(tmp_path, {expected_format}, transformers.CompressedTensorsConfig(run_compressed=False))
