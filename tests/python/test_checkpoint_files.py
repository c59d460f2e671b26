"""A checkpoint's files: where they are, how they are spelt, and what is said when they are wrong."""

import json
from typing import get_args

import pytest
import torch
from checkpoints import (
    LAYER,
    Sample,
    auto_round,
    awq,
    bitnet,
    compressed_mxfp4,
    compressed_nvfp4,
    deepseek_fp4,
    filled,
    fp8,
    fp8_blocks,
    fp8_tensor,
    gptq,
    gptq8,
    modelopt,
    modelopt_mxfp4,
    modelopt_nvfp4,
    w4a8,
    w4a16,
    w8a8,
    w8a16,
)
from safetensors.torch import save_file
from support import assert_same

import hotgemm
from hotgemm._quantized.formats import Format

INDEX = "model.safetensors.index.json"
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]


def write_json(path, value):
    path.write_text(json.dumps(value))


def native(name="int4"):
    state = hotgemm.quantize(torch.randn(2, 8), name).state_dict()
    parts = {"weight" if key == "header" else f"weight_{key}": tensor for key, tensor in state.items()}
    return Sample({"quant_method": "hotgemm"}, parts)


def assert_loads(path):
    weight = hotgemm.load_checkpoint(path)[f"{LAYER}.weight"]
    assert weight.dequantize()[0, :3].tolist() == [-3.5, -3, -2.5]


@pytest.fixture
def single(tmp_path):
    return gptq().save(tmp_path)


@pytest.fixture
def sharded(single):
    """A layer whose tensors are spread over two files."""
    (single / "model.safetensors").unlink()
    tensors = gptq().tensors() | {"lm_head.weight": torch.ones(2, 8)}
    homes = {name: SHARDS[i % 2] for i, name in enumerate(tensors)}
    for shard in SHARDS:
        save_file({name: tensors[name] for name in tensors if homes[name] == shard}, single / shard)
    write_json(single / INDEX, {"weight_map": homes})
    return single


@pytest.mark.parametrize("entry", ["", "config.json", INDEX, SHARDS[1]])
def test_shards_load_from_any_of_their_files(sharded, entry):
    assert_loads(str(sharded / entry))
    assert_same(hotgemm.load_checkpoint(sharded / entry)["lm_head.weight"], torch.ones(2, 8))


def test_shards_may_have_any_names(sharded):
    index = (sharded / INDEX).read_text()
    for number, shard in enumerate(SHARDS):
        (sharded / shard).rename(sharded / f"layers-{number}.safetensors")
        index = index.replace(shard, f"layers-{number}.safetensors")
    (sharded / INDEX).write_text(index)
    assert_loads(sharded / "layers-0.safetensors")
    assert hotgemm.load_checkpoint(sharded / "layers-0.safetensors").keys() == hotgemm.load_checkpoint(sharded).keys()


def test_one_file_may_have_any_name(single):
    (single / "model.safetensors").rename(single / "gptq_model-4bit-32g.safetensors")
    (single / "._gptq_model-4bit-32g.safetensors").write_bytes(b"left by macOS")
    assert_loads(single)
    (single / "other.safetensors").touch()
    with pytest.raises(ValueError, match="name one of them"):
        hotgemm.load_checkpoint(single)
    assert_loads(single / "gptq_model-4bit-32g.safetensors")


@pytest.mark.parametrize(("outer", "inner"), [({"dtype": "bfloat16"}, {}), ({}, {"torch_dtype": "bfloat16"})])
def test_a_weight_takes_the_dtype_of_the_model(single, outer, inner):
    write_json(single / "config.json", outer | {"text_config": inner | {"quantization_config": gptq().settings}})
    assert hotgemm.load_checkpoint(single)[f"{LAYER}.weight"].dtype is torch.bfloat16


def test_an_unquantized_checkpoint_comes_back_as_it_is(tmp_path):
    sample = Sample(None, {"weight": torch.randn(3, 4), "mask": torch.ones(3).byte(), "scales": torch.ones(3)})
    assert_same(hotgemm.load_checkpoint(sample.save(tmp_path)), sample.tensors())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_config_as_people_save_and_type_it(single, encoding):
    settings = {"quant_method": " GPTQ", "bits": "4", "group_size": 32.0, "sym": "True", "desc_act": None}
    text = json.dumps({"name": "caf\u00e9", "quantization_config": settings}, indent=1, ensure_ascii=False)
    (single / "config.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert_loads(single)


def test_the_older_file_of_settings(tmp_path):
    gptq().changed(qzeros=filled(0x88888888, 2, 1)).save(tmp_path)
    write_json(tmp_path / "quantize_config.json", {"bits": 4, "group_size": 32, "checkpoint_format": "gptq_v2"})
    assert_loads(tmp_path)
    write_json(tmp_path / "config.json", {})
    assert_loads(tmp_path)
    write_json(tmp_path / "config.json", {"quantization_config": gptq().settings | {"format": "gptq"}})
    with pytest.raises(ValueError, match=r"quantize_config\.json: checkpoint_format must be .* like .*config\.format"):
        hotgemm.load_checkpoint(tmp_path)


DAMAGE = {
    "a missing shard": (lambda at: (at / SHARDS[1]).unlink(), f"{SHARDS[1]} is missing"),
    "a missing index": (lambda at: (at / INDEX).unlink(), f"{INDEX} is missing"),
    "a missing config": (lambda at: (at / "config.json").unlink(), f"{LAYER}.* has no quantization_config"),
    "no tensors": (lambda at: [path.unlink() for path in at.glob("model*")], "no .safetensors file"),
    "a cut shard": (lambda at: (at / SHARDS[0]).write_bytes((at / SHARDS[0]).read_bytes()[:-1]), "00001.* is damaged"),
    "an empty shard": (lambda at: (at / SHARDS[0]).write_bytes(b""), "00001.* is damaged"),
    "a pointer": (lambda at: (at / SHARDS[0]).write_text("version https://git-lfs.github.com/spec/v1\n"), "lfs pull"),
    "another model's shard": (lambda at: save_file({"a": torch.ones(1)}, at / SHARDS[0]), f"lacks .*{LAYER}.qweight"),
    "a cut config": (lambda at: (at / "config.json").write_text('{\n"quantiz'), "config.json, line 2"),
    "an empty index": (lambda at: write_json(at / INDEX, {}), "weight_map must be"),
    "a file elsewhere": (lambda at: write_json(at / INDEX, {"weight_map": {"a": "../b"}}), "weight_map.a must be"),
    "a space before it": (lambda at: write_json(at / INDEX, {"weight_map": {"a": " ../b"}}), "weight_map.a must be"),
    "a space before a root": (lambda at: write_json(at / INDEX, {"weight_map": {"a": " /b"}}), "weight_map.a must be"),
    "a file with no name": (lambda at: write_json(at / INDEX, {"weight_map": {"a": ""}}), "weight_map.a must be"),
    "too long a name": (lambda at: write_json(at / INDEX, {"weight_map": {"a": "b" * 999}}), "bbb is missing"),
    "endless nesting": (lambda at: (at / "config.json").write_text("[" * 10**5), "config.json, line 1"),
    "a folder for a config": (lambda at: (at / "quant_config.json").mkdir(), "quant_config.json: expected a JSON file"),
    "ModelOpt's low-rank FP4": (
        lambda at: (
            write_json(at / "config.json", {}),
            write_json(at / "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4_SVD"}}),
        ),
        'hf_quant_config.json: quantization.quant_algo .* "NVFP4_SVD"',
    ),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_file_is_named(sharded, name):
    damage, cause = DAMAGE[name]
    damage(sharded)
    with pytest.raises((ValueError, FileNotFoundError), match=cause):
        hotgemm.load_checkpoint(sharded)


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no folder or file .*nowhere"):
        hotgemm.load_checkpoint(tmp_path / "nowhere")


@pytest.mark.parametrize(
    ("sample", "key", "value"),
    [
        (gptq(), "quant_method", "bitsandbytes"),
        (gptq(), "quant_method", None),
        (gptq(), "bits", 3),
        (gptq(), "group_size", 16),
        (gptq(), "group_size", 0),
        (gptq(), "group_size", "many"),
        (gptq(), "sym", "perhaps"),
        (gptq(), "checkpoint_format", "marlin"),
        (gptq(), "is_marlin_format", True),
        (gptq(), "pack_dtype", "int16"),
        (gptq(), "dynamic", {"(": {}}),
        (gptq(), "dynamic", ["a"]),
        (gptq(), "group_size", "inf"),
        (gptq(), "rotation", "hadamard"),
        (gptq(), "adapter", {"name": "lora", "rank": 8}),
        (gptq(), "dynamic", {".*": {"pack_dtype": "int8"}}),
        (gptq(), "dynamic", {".*": {"format": "marlin"}}),
        (auto_round(), "packing_format", "auto_round:llm_compressor"),
        (auto_round(), "data_type", "mx_fp"),
        (auto_round(), "act_bits", 8),
        (auto_round(), "rotation_config", {"block_size": 32}),
        (auto_round(), "spinquant_config", {"r1": True}),
        (auto_round(), "extra_config", {LAYER: {"bits": 2}}),
        (auto_round(), "extra_config", {"up_proj$": {"rotation_config": {"block_size": 32}}}),
        (awq(), "version", "gemv"),
        (awq(), "checkpoint_format", "gemv_fast"),
        (awq(), "backend", "llm-awq"),
        (awq(), "rotation", "random"),
        (awq(), "dynamic", {".*": {"bits": 8}}),
        (w4a16(), "moe_sparsity_config", {"method": "prune"}),
        (fp8_blocks(), "format", "float8_e5m2"),
        (fp8_blocks(), "weight_scale_semantics", "other"),
        (modelopt(), "quant_algo", "NVFP4_AWQ"),
        (modelopt(), "quant_algo", None),
        (w4a16(), "format", "dense"),
        (modelopt(), "quant_algo", "W8A8_SQ_PER_CHANNEL"),
        (bitnet().changed({"use_rms_norm": True}), "rms_norm_eps", -1),
        (awq(), "zero_point", False),
        (w4a16(), "format", "mxfp6-pack-quantized"),
        (w4a16(), "transform_config", {"config_groups": {"u": {}}}),
        (w4a16(), "sparsity_config", {"format": "sparse-24-bitmask"}),
        (w4a16(), "config_groups", {"group_0": {"targets": ["Embedding"]}}),
        (w4a16(), "config_groups", {"group_0": {"targets": None}}),
        (fp8_blocks(), "weight_block_size", [64, 64]),
        (fp8_blocks(), "fmt", "e5m2"),
        (bitnet(), "linear_class", "other"),
        (bitnet(), "quantization_mode", "online"),
    ],
)
def test_a_setting_that_is_wrong_or_unsupported_is_named(tmp_path, sample, key, value):
    with pytest.raises(ValueError, match=rf"config\.json: quantization_config\.{key}\b"):
        sample.changed({key: value}).weight(tmp_path)


@pytest.mark.parametrize(
    ("sample", "key"),
    [
        (w4a16(num_bits=3), "weights.num_bits"),
        (w4a16(type="float"), "weights.type"),
        (w4a16(strategy="tensor_group"), "weights.strategy"),
        (w8a8(type="float", symmetric=False), "weights.symmetric"),
        (w8a8(type="float", strategy="group"), "weights.strategy"),
        (compressed_nvfp4(symmetric=False), "weights.symmetric"),
        (w8a8(strategy="block"), "weights.strategy"),
        (w8a8({"num_bits": 4}), "input_activations.num_bits"),
    ],
)
def test_a_scheme_that_is_unsupported_is_named(tmp_path, sample, key):
    with pytest.raises(ValueError, match=f"config_groups.group_0.{key} must be"):
        sample.weight(tmp_path)


@pytest.mark.parametrize(
    ("sample", "cause"),
    [
        (gptq().changed({"group_size": 64}), r"scales must have shape \[1, 8\]"),
        (gptq().changed({"desc_act": True}), "g_idx is missing"),
        (gptq().changed({"sym": True, "format": "gptq_v2"}), "qzeros holds zero points other than 8"),
        (gptq().changed({"dynamic": {"-:.*up_proj": {}}}), "qweight is there, but"),
        (gptq().changed(g_idx=filled(0, 64)), "g_idx must give 32 columns to each group"),
        (gptq().changed(g_idx=torch.arange(64).int()), "g_idx must give"),
        (gptq().changed(scales=torch.full((2, 8), torch.inf)), "scales holds a NaN or an infinity"),
        (gptq().changed(bias=torch.ones(7)), r"bias must have shape \[8\]"),
        (awq().changed({"quant_method": "gptq", "version": None}), "scales must have shape"),
        (gptq().changed({"quant_method": "awq"}), "scales must have shape"),
        (w4a16(actorder="group"), "weight_g_idx is missing"),
        (w4a16(symmetric=False), "weight_zero_point is missing"),
        (w4a16().changed(weight_zero_point=filled(5, 1, 2)), "weight_zero_point must be"),
        (w4a16().changed(weight_shape=torch.tensor([8, 128])), r"weight_packed must have shape \[8, 16\]"),
        (w8a8().changed(weight_zero_point=torch.ones(1, 1).char()), "weight_zero_point must be all zeros"),
        (gptq8().changed({"format": "gptq_v2"}), "qzeros holds zero points other than 128"),
        (w4a8().changed(weight=torch.full((1, 64), 8).char()), "weight holds a value that needs more than 4 bits"),
        (modelopt_nvfp4().changed(weight_scale=fp8([0x44, 0x7F])), "weight_scale holds a NaN"),
        (modelopt_nvfp4().changed(weight_scale=fp8([0xFF, 0x44])), "weight_scale holds a NaN"),
        (modelopt_nvfp4().changed(weight_scale=fp8([0x44])), r"weight_scale must have shape \[1, 2\]"),
        (modelopt_nvfp4().changed(weight_scale_2=torch.tensor(torch.nan)), "weight_scale_2 holds a NaN"),
        (compressed_nvfp4().changed(weight_global_scale=torch.zeros(1)), "weight_global_scale holds a zero"),
        (compressed_mxfp4().changed(weight_scale=torch.tensor([[255]]).byte()), "weight_scale holds a NaN"),
        (deepseek_fp4().changed(scale=torch.tensor([[0.3]])), "scale holds a number that .*e8m0.* lacks"),
        (fp8_tensor().changed(weight=fp8([0x38, 0xFF])), "weight holds a NaN"),
        (fp8_tensor().changed(pre_quant_scale=torch.ones(4)), "pre_quant_scale has no meaning"),
        (fp8_tensor().changed(output_scale=torch.ones(())), "output_scale has no meaning"),
        (gptq().changed(**{"lora_A.weight": torch.ones(2, 64)}), "lora_A.weight has no meaning"),
        (
            fp8_tensor().changed({"weight_scale_semantics": "inverse"}, weight_scale=torch.zeros(1)),
            "weight_scale holds a zero",
        ),
        (fp8_blocks().changed({"weight_block_size": None}), "weight_scale_inv must hold one scale, or"),
        (fp8_blocks(257, 256), r"weight_scale_inv must have shape \[3, 2\]"),
        (bitnet().changed(weight=torch.tensor([[0x03]]).byte()), "weight holds a value other than"),
        (bitnet().changed(weight=torch.full((8, 1), 0.5)), "weight holds a value other than"),
        (bitnet().changed(weight_scale=torch.zeros(1)), "weight_scale holds a zero"),
        (bitnet().changed({"use_rms_norm": True}), "rms_norm.weight is missing"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(tmp_path, sample, cause):
    with pytest.raises(ValueError, match=f"{LAYER}.{cause}"):
        sample.weight(tmp_path)


@pytest.mark.parametrize("name", get_args(Format))
def test_a_nan_in_our_own_format_is_refused(tmp_path, name):
    sample = native(name)
    part = "block_scales" if "weight_block_scales" in sample.parts else "scales"
    sample.parts[f"weight_{part}"].view(torch.uint8).fill_(0xFF)  # a NaN of any width
    with pytest.raises(ValueError, match=f"{LAYER}.weight.*{part} holds a NaN"):
        sample.weight(tmp_path)


def test_a_nan_among_our_own_codes_is_refused(tmp_path):
    with pytest.raises(ValueError, match=f"{LAYER}.weight_codes holds a NaN"):
        native("fp8").changed(weight_codes=torch.full((2, 8), 0xFF).byte()).weight(tmp_path)


@pytest.mark.parametrize("make", [gptq, w4a16, w8a8, fp8_tensor, fp8_blocks, native])
def test_nothing_that_was_loaded_follows_its_file(tmp_path, make):
    def contents():
        return {"bias": loaded[f"{LAYER}.bias"].clone(), "matrix": loaded[f"{LAYER}.weight"].dequantize()}

    sample = make()
    loaded = hotgemm.load_checkpoint(sample.changed(bias=torch.ones(sample.weight(tmp_path).shape[0])).save(tmp_path))
    before, data = contents(), (tmp_path / "model.safetensors").read_bytes()
    with (tmp_path / "model.safetensors").open("r+b") as file:
        file.write(bytes(len(data)))
    assert_same(contents(), before)


def test_a_shard_or_an_index_is_read_even_beside_a_whole_file(sharded):
    save_file({"stale": torch.ones(1)}, sharded / "model.safetensors")
    assert_loads(sharded / SHARDS[0])
    assert_loads(sharded / INDEX)


def test_a_tensor_in_two_shards_needs_the_index(sharded):
    for shard in SHARDS:
        save_file({shard: torch.ones(1), "twice": torch.ones(1)}, sharded / shard)
    write_json(sharded / INDEX, {"weight_map": {shard: shard for shard in SHARDS}})
    with pytest.raises(ValueError, match="both hold twice"):
        hotgemm.load_checkpoint(sharded)


def test_a_file_of_one_nameless_layer(single):
    save_file(gptq().parts, single / "model.safetensors")
    assert hotgemm.load_checkpoint(single)["weight"].shape == (8, 64)


def test_a_quantized_parameter_of_no_layer_is_refused(tmp_path):
    parts = {"table": fp8([0x38])[None], "table_scale_inv": torch.ones(1, 1, 1)}
    with pytest.raises(ValueError, match=f"{LAYER}.table is quantized"):
        Sample(fp8_blocks().settings, parts).weight(tmp_path)


@pytest.mark.filterwarnings("ignore:hotgemm.*16 bits")
@pytest.mark.parametrize(
    "make",
    [
        *(gptq, gptq8, awq, auto_round, modelopt, native, w4a16, w4a8, w8a8, w8a16, fp8_tensor, fp8_blocks, bitnet),
        *(compressed_mxfp4, compressed_nvfp4, modelopt_mxfp4, modelopt_nvfp4),
    ],
)
def test_no_tensor_can_be_lost_retyped_or_reshaped_unnoticed(tmp_path, make):
    sample = make()
    for part, tensor in sample.parts.items():
        for damaged in (None, tensor.to(torch.int16), tensor[None, None, None]):
            with pytest.raises(ValueError, match=f"{LAYER}.{'weight' if make is native else part}"):
                sample.changed(**{part: damaged}).weight(tmp_path)
