"""What each checkpoint format means: worked examples, random layers, and what the real packers write."""

import contextlib
import json
import re
import types

import checkpoints
import pytest
import torch
from checkpoints import LAYER, Sample, filled, packed
from safetensors.torch import save_file
from support import assert_same, error, reference, whole

import hotgemm
from hotgemm._checkpoints.patterns import Patterns
from hotgemm._checkpoints.settings import Settings
from hotgemm._quantized.weight import concatenate

# A checkpoint that hotgemm follows to the letter must load in silence.
pytestmark = pytest.mark.filterwarnings("error:hotgemm")

RAMP = [-3.5, -3, -2.5, -2, -1.5, -1, -0.5, 3.5]
MXFP4, NVFP4 = [0.125, 0.25, 1.5, -1.5], [0.375, 0.75, 4.5, -4.5]


class TestWorkedExamples:
    def test_gptq_in_both_versions(self, tmp_path, device):
        v1 = checkpoints.gptq().changed({"sym": True})
        v2 = v1.changed({"format": "gptq_v2"}, qzeros=filled(0x88888888, 2, 1))
        for sample in (v1, v2, v1.changed({"checkpoint_format": "gptq", "format": "gptq_v2"})):
            assert sample.matrix(tmp_path, device)[0, :8].tolist() == RAMP

    def test_gptq_with_scattered_groups(self, tmp_path, device):
        scales = torch.tensor([[0.5], [0.25]]).repeat(1, 8).half()
        sample = checkpoints.gptq().changed({"desc_act": True}, scales=scales, g_idx=torch.arange(64).int() % 2)
        assert sample.matrix(tmp_path, device)[0, :8].tolist() == [-3.5, -1.5, -2.5, -1, -1.5, -0.5, -0.5, 1.75]

    def test_gptq_v1_with_a_zero_point_of_0(self, tmp_path):
        weight = checkpoints.gptq().changed(qzeros=filled(0x777776F7, 2, 1)).weight(tmp_path)
        assert weight.state_dict()["zero_points"][:, 0].tolist() == [8, 0, 8, 8, 8, 8, 8, 8]
        with pytest.warns(UserWarning, match=rf"{LAYER}\.qzeros .* AutoGPTQ"):
            checkpoints.gptq().changed(qzeros=filled(0xFFFFFFF7, 2, 1)).weight(tmp_path)

    def test_awq(self, tmp_path, device):
        assert checkpoints.awq().matrix(tmp_path, device)[:, 0].tolist() == [-4, 0.5, -3, -2.5, -2, -1.5, -1, -0.5]

    def test_w4a16(self, tmp_path, device):
        assert checkpoints.w4a16().matrix(tmp_path, device)[0, :8].tolist() == RAMP
        sample = checkpoints.w4a16(symmetric=False).changed(weight_zero_point=filled(0x88888885, 1, 2))
        assert sample.matrix(tmp_path, device)[:2, :8].tolist() == [[-2, -1.5, -1, -0.5, 0, 0.5, 1, 5], RAMP]

    def test_fp8(self, tmp_path, device):
        sample = checkpoints.fp8_tensor()
        for each in (sample, sample.changed(weight_scale=None, weight_scale_inv=torch.tensor([0.25]))):
            assert each.matrix(tmp_path, device).tolist() == [[0.25, -0.75, 112, 0.375], [0.25] * 4]

    @pytest.mark.parametrize(("zero_point", "expected"), [(0, 308.75), (2, 308.25)])
    def test_int8(self, tmp_path, device, zero_point, expected):
        weight = checkpoints.w8a8().weight(tmp_path, device)
        assert weight.dequantize().tolist() == [[-64, 1.5, 63.5]]
        x = (torch.tensor([10, -20, 30], device=device).half() - zero_point) * 0.25
        # The kernels round x to steps of their own, each 1/127 of its largest value.
        assert hotgemm.linear(x, weight).item() == pytest.approx(expected, abs=64 * 7.5 / 254 + 0.5)
        assert hotgemm.linear(x.double(), weight).item() == expected

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float8_e8m0fnu])
    @pytest.mark.parametrize("shape", [(256, 256), (131, 201)])
    def test_fp8_in_blocks(self, tmp_path, device, dtype, shape):
        sample = checkpoints.fp8_blocks(*shape)
        matrix = sample.changed(weight_scale_inv=sample.parts["weight_scale_inv"].to(dtype)).matrix(tmp_path, device)
        assert [matrix[5, 200], matrix[130, 5], matrix[127, 127], matrix[128, 128]] == [0.75, 6, 1.5, 12]

    def test_8_bit_weights_alone(self, tmp_path, device):
        v2 = checkpoints.gptq8().changed({"format": "gptq_v2"}, qzeros=filled(0x80808080, 2, 2))
        for sample in (checkpoints.gptq8(), v2, checkpoints.w8a16()):
            assert sample.matrix(tmp_path, device)[0, :4].tolist() == [-64, 0, 1.5, 63.5]

    def test_int8_without_activations_leaves_x_as_it_is(self, tmp_path, device):
        modelopt = Sample({"quant_method": "modelopt", "quant_algo": "W8A16"}, checkpoints.w8a8().parts)
        x = torch.tensor([2.5, -5, 7.5], device=device).half()
        for sample in (checkpoints.w8a8(None), modelopt):
            assert hotgemm.linear(x, sample.weight(tmp_path, device)).item() == 308.75

    def test_w4a8_is_int4(self, tmp_path, device):
        unpacked = checkpoints.w4a8()
        for sample in (unpacked, Sample(unpacked.settings | {"format": "pack-quantized"}, checkpoints.w4a16().parts)):
            with pytest.warns(UserWarning, match="keeps them in 16 bits"):
                assert sample.matrix(tmp_path, device)[0, :8].tolist() == RAMP

    def test_mxfp4(self, tmp_path, device):
        for sample in (checkpoints.compressed_mxfp4(), checkpoints.modelopt_mxfp4()):
            assert sample.matrix(tmp_path, device).tolist() == [MXFP4 * 8]
        with pytest.warns(UserWarning, match="keeps them in 16 bits"):
            assert checkpoints.deepseek_fp4().matrix(tmp_path, device).tolist() == [MXFP4 * 8]

    def test_nvfp4(self, tmp_path, device):
        for sample in (checkpoints.compressed_nvfp4(), checkpoints.modelopt_nvfp4()):
            assert sample.matrix(tmp_path, device).tolist() == [NVFP4 * 8]
        beside_fp8 = Sample(checkpoints.fp8_blocks().settings, checkpoints.modelopt_nvfp4().parts)
        with pytest.warns(UserWarning, match="keeps them in 16 bits"):
            assert beside_fp8.matrix(tmp_path, device).tolist() == [NVFP4 * 8]

    def test_modelopts_int4(self, tmp_path, device):
        parts = {"weight": torch.tensor([[0xE1, 0x78]]).byte(), "weight_scale": torch.full((2, 1), 0.5)}
        for size in ({"group_size": 128}, {"config_groups": {"group_0": {"weights": {"group_size": 128}}}}):
            sample = Sample({"quant_method": "modelopt", "quant_algo": "W4A16_AWQ"} | size, parts)
            assert sample.matrix(tmp_path, device).tolist() == [[0.5, -4], [-1, 3.5]]

    def test_mxfp8_is_refused(self, tmp_path):
        parts = {"weight": checkpoints.fp8([0x38, 0xC4, 0x7E, 0x3C]), "weight_scale": torch.tensor([[125]]).byte()}
        settings = checkpoints.scheme("mxfp8-quantized", type="float", strategy="group", group_size=32)
        with pytest.raises(ValueError, match=r'format must be .* but is "mxfp8-quantized"'):
            Sample(settings, parts).weight(tmp_path)

    @pytest.mark.parametrize(("linear_class", "scale"), [(None, 0.25), ("bitlinear", 0.25), ("autobitlinear", 4)])
    def test_bitnet(self, tmp_path, device, linear_class, scale):
        matrix = checkpoints.bitnet().changed({"linear_class": linear_class}).matrix(tmp_path, device)
        assert (matrix[:, 0] / scale).tolist() == [1, 0, -1, 1, 0, -1, 1, -1]


@pytest.mark.parametrize("size", [32, 96, 128, 256, -1])
@pytest.mark.parametrize(
    "method", ["gptq", "gptq scattered", "awq", "w4a16", "w4a16 scattered", "gptq8 scattered", "w8a16"]
)
def test_a_random_integer_layer_multiplies_exactly(tmp_path, device, method, size):
    n, k, bits = 24, 328, 8 if "8" in method else 4
    groups = torch.arange(k) // (k if size == -1 else size)
    groups = groups[torch.randperm(k)] if "scattered" in method else groups
    codes, zeros = torch.randint(2**bits, (n, k)), torch.randint(1, 2**bits, (n, groups.max() + 1))
    scales = 2.0 ** torch.randint_like(zeros, -2, 1).half()
    if method == "awq":
        rows = torch.arange(n).view(-1, 8)[:, checkpoints.AWQ_ROWS].flatten()
        sample = Sample(
            {"quant_method": "awq", "w_bit": 4, "q_group_size": size},
            {"qweight": packed(codes[rows].T), "qzeros": packed(zeros[rows].T), "scales": scales.T},
        )
    elif "gptq" in method:
        parts = {"qweight": packed(codes, bits).T, "qzeros": packed(zeros.T - 1, bits), "scales": scales.T}
        sample = checkpoints.gptq().changed({"bits": bits, "group_size": size}, g_idx=groups.int(), **parts)
    else:
        sample = checkpoints.w4a16(num_bits=bits, symmetric=False, group_size=size).changed(
            weight_packed=packed(codes, bits),
            weight_scale=scales,
            weight_zero_point=packed(zeros.T, bits).T,
            weight_shape=torch.tensor([n, k]),
            weight_g_idx=groups.int() if "scattered" in method else filled(-1, k),
        )
    weight, x = sample.weight(tmp_path, device), whole(3, k, device=device)
    expected = ((codes - zeros[:, groups]) * scales[:, groups]).to(device)
    assert ("order" in weight.state_dict()) == ("scattered" in method and size != -1)
    assert_same(weight.dequantize(), expected)
    assert_same(hotgemm.linear(x, weight), reference(x, expected))


@pytest.mark.parametrize(
    "sample",
    [
        checkpoints.auto_round(),
        checkpoints.auto_round(None),
        checkpoints.auto_round("auto_round").changed(qzeros=filled(0x88888888, 2, 1)),
        checkpoints.auto_round("auto_round:gptqmodel").changed(qzeros=filled(0x88888888, 2, 1)),
        checkpoints.auto_round().changed({"bits": 8, "extra_config": {LAYER: {"bits": 4}, ".*up.*": {"bits": 2}}}),
        checkpoints.auto_round().changed({"group_size": 64, "extra_config": {r"mlp\.up_.*": {"group_size": 32}}}),
        checkpoints.gptq().changed({"bits": None, "group_size": None, "w_bit": 4, "q_group_size": 32}),
    ],
)
def test_other_writers_of_gptqs_tensors(tmp_path, sample):
    assert sample.matrix(tmp_path)[0, :8].tolist() == RAMP


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "auto-round", "packing_format": "auto_round:auto_awq"},
        {"zero_point": False, "provider": "auto-round"},
        {"group_size": 64, "dynamic": {"+:.*up_proj": {"group_size": 32}}},
    ],
)
def test_other_writers_of_awqs_tensors(tmp_path, settings):
    sample = checkpoints.awq().changed(settings, qzeros=filled(0x88888888, 2, 1))
    assert sample.matrix(tmp_path)[:, 0].tolist() == [-4, -3.5, -3, -2.5, -2, -1.5, -1, -0.5]


BLOCKS = torch.tensor([[0.5, 0.25], [2, 4]])
IN_BLOCKS = {"weight_block_size": [128, 128]}
MIXED = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {LAYER: {"quant_algo": "FP8_PB_WO"}}}


@pytest.mark.parametrize(
    ("settings", "part", "scales"),
    [
        ({}, "weight_scale_inv", BLOCKS),
        (IN_BLOCKS, "scale", BLOCKS.to(torch.float8_e8m0fnu)),
        (IN_BLOCKS | {"scale_fmt": "ue8m0"}, "weight_scale_inv", BLOCKS.to(torch.float8_e8m0fnu).view(torch.uint8)),
        (IN_BLOCKS, "weight_scale", BLOCKS.view(2, 1, 2, 1)),
        (IN_BLOCKS | {"weight_scale_semantics": "inverse", "format": "float8_e4m3fn"}, "weight_scale_inv", 1 / BLOCKS),
        (
            {"weight_scale_method": "row", "weight_block_size": None, "dynamic": {".*": IN_BLOCKS}},
            "weight_scale_inv",
            1 / BLOCKS,
        ),
        ({"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"}, "weight_scale", BLOCKS.view(2, 1, 2, 1)),
        ({"quant_method": "modelopt"} | MIXED, "weight_scale", BLOCKS.view(2, 1, 2, 1)),
    ],
)
def test_each_spelling_of_fp8_scales_in_blocks(tmp_path, settings, part, scales):
    sample = Sample(
        {"quant_method": "fp8"} | settings, {"weight": checkpoints.fp8([0x44]).repeat(256, 256), part: scales}
    )
    rounds_x_otherwise = "scale_fmt" in settings or "quant_algo" in settings
    with pytest.warns(UserWarning, match="activation") if rounds_x_otherwise else contextlib.nullcontext():
        assert_same(sample.matrix(tmp_path)[::128, ::128], 3 * BLOCKS)


@pytest.mark.parametrize(
    ("settings", "scales"),
    [
        ({"weight_scale_semantics": "inverse", "weight_scale_method": "tensor"}, 4.0),
        ({"weight_scale_semantics": "inverse", "weight_scale_method": "row"}, [4.0, 4.0]),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, 0.25),
        ({"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, [0.25, 0.25]),
    ],
)
def test_each_spelling_of_fp8_scales_by_row(tmp_path, settings, scales):
    sample = checkpoints.fp8_tensor().changed(settings, weight_scale=torch.tensor(scales))
    assert sample.matrix(tmp_path).tolist() == [[0.25, -0.75, 112, 0.375], [0.25] * 4]


def test_modelopt_gives_a_lone_block_a_scalar_scale(tmp_path):
    with pytest.warns(UserWarning, match="weights alone"):
        matrix = checkpoints.modelopt().changed({"quant_algo": "FP8_PB_WO"}).matrix(tmp_path)
    assert matrix[0].tolist() == [0.25, -0.75, 112, 0.375]


@pytest.mark.parametrize("make", [checkpoints.modelopt, checkpoints.modelopt_mxfp4, checkpoints.modelopt_nvfp4])
@pytest.mark.parametrize("is_mixed", [False, True])
def test_both_forms_of_modelopts_config(tmp_path, make, is_mixed):
    expected, settings = make().matrix(tmp_path), {"quant_algo": make().settings["quant_algo"]}
    if is_mixed:
        settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {LAYER: settings}}
    producer, groups = {"producer": {"name": "modelopt"}}, {"config_groups": {"group_0": {"targets": ["Linear"]}}}
    for method in ({"quant_method": "modelopt"}, {}):
        assert_same(Sample(settings | producer | groups | method, make().parts).matrix(tmp_path), expected)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(producer | {"quantization": settings}))
    for in_config in (None, settings | producer):
        assert_same(Sample(in_config, make().parts).matrix(tmp_path), expected)


@pytest.mark.parametrize("spell", [str, re.escape, lambda name: f"^{re.escape(name)}$", lambda name: f".*{name[6:]}.*"])
def test_a_long_table_of_patterns_is_not_searched(spell):
    names = [f"model.layers.{i}.mlp.experts.{e}.up_proj" for i in range(12) for e in range(12)]
    patterns = Patterns(Settings({}, ""), "dynamic", map(spell, names))
    assert [patterns.first(name) for name in names] == list(range(len(names)))
    assert {len(list(patterns._candidates(name))) for name in names} == {1}


def test_patterns_mean_what_they_mean_to_re():
    table = ["a.1$", r"a\.1\.", "a.1.", ".*b.c$", r".*\.c", "^a..", r"a\.\d+\.b", "ab*", "..", r"a\.*", "^.*1"]
    for start in range(len(table)):
        patterns = Patterns(Settings({}, ""), "dynamic", table[start:])
        for name in ["a.1", "a_1", "a.12", "a.1.b", "a.22.b", "x.b_c", "x.c", "a", "1", ""]:
            assert patterns.first(name) == next((i for i, p in enumerate(table[start:]) if re.match(p, name)), None)


def test_gptq_takes_the_first_override_that_matches(tmp_path):
    dynamic = {"-:lm_head": {}, r"+:.*\.up_proj": {"group_size": 64}, ".*": {"bits": 8}}
    sample = checkpoints.gptq(k=128, size=64).changed({"group_size": 32, "dynamic": dynamic})
    assert sample.weight(tmp_path).group_size == 64


@pytest.mark.parametrize("target", [LAYER, r"re:.*up_proj$"])
def test_a_name_or_a_pattern_wins_over_a_class(tmp_path, target):
    sample = checkpoints.w4a16()
    ours = sample.settings["config_groups"]["group_0"] | {"targets": [target], "format": "pack-quantized"}
    others = {"targets": ["Linear"], "format": "nvfp4-pack-quantized"}
    sample = sample.changed({"format": "mixed-precision", "config_groups": {"a": others, "b": ours}})
    assert sample.matrix(tmp_path)[0, :8].tolist() == RAMP


def test_projections_with_a_scale_each_merge_exactly(tmp_path, device):
    samples = [checkpoints.fp8_tensor().changed(weight_scale=torch.tensor(scale)) for scale in (0.3, 0.7)]
    merged = concatenate([sample.weight(tmp_path, device) for sample in samples])
    expected = [sample.parts["weight"].float() * sample.parts["weight_scale"] for sample in samples]
    assert_same(merged.dequantize(torch.float32).cpu(), torch.cat(expected))


@pytest.mark.parametrize(
    ("sample", "note"),
    [
        (checkpoints.w8a8(None, type="float").changed(**checkpoints.fp8_tensor().parts), "weights alone.*per-token"),
        (checkpoints.modelopt_nvfp4().changed(input_scale=torch.ones(())), "keeps them in 16 bits"),
        (checkpoints.w8a8({"symmetric": False}).changed(input_zero_point=torch.ones(1).char()), "static.*per-token"),
        (checkpoints.w8a8({"dynamic": True, "strategy": "tensor"}), "per-token.*input_activations"),
        (checkpoints.fp8_tensor().changed({"activation_scheme": "static"}, input_scale=torch.ones(())), "static"),
        (checkpoints.fp8_blocks().changed({"scale_fmt": "ue8m0"}), "powers of two"),
    ],
)
def test_other_activation_scales_get_one_warning(tmp_path, sample, note):
    with pytest.warns(UserWarning, match=note) as heard:
        assert list(hotgemm.load_checkpoint(sample.save(tmp_path))) == [f"{LAYER}.weight"]
    assert len(heard) == 1


@pytest.mark.parametrize(
    ("preset", "expected_format"),
    [
        ("W4A16", "int4"),
        ("W4A16_ASYM", "int4"),
        ("W8A8", "int8"),
        ("W8A16", "int8_weight_only"),
        ("W8A16 by row", "int8_weight_only"),
        ("W8A16 with zero points", "int8_weight_only"),
        ("W4A8", "int4"),
        ("W4AFP8", "int4"),
        ("FP8", "fp8"),
        ("FP8_DYNAMIC", "fp8"),
        ("FP8_BLOCK", "fp8_block"),
        ("MXFP4A16", "mxfp4"),
        ("MXFP4", "mxfp4"),
        ("NVFP4A16", "nvfp4"),
        ("NVFP4", "nvfp4"),
    ],
)
def test_what_compressed_tensors_writes(tmp_path, preset, expected_format):
    library = pytest.importorskip("compressed_tensors")
    quantization = library.quantization
    scheme = quantization.preset_name_to_scheme(preset.split()[0], ["Linear"])
    if " " in preset:
        scheme.weights = quantization.QuantizationArgs(num_bits=8, strategy="channel", symmetric="row" in preset)
    model = torch.nn.ModuleDict({"up": torch.nn.Linear(384, 256), "head": torch.nn.Linear(256, 4)})
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["head"])
    quantization.apply_quantization_config(model, config)

    layer = model["up"].requires_grad_(False)
    expected = checkpoints.calibrate(layer)
    assert error(expected, layer.weight.double()) < 0.15

    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    compressor.update_config(tmp_path)
    save_file(
        {name: tensor.contiguous() for name, tensor in model.state_dict().items()}, tmp_path / "model.safetensors"
    )
    treats_x_otherwise = preset in ("FP8", "W4A8", "W4AFP8", "MXFP4", "NVFP4")
    with pytest.warns(UserWarning, match="activation") if treats_x_otherwise else contextlib.nullcontext():
        loaded = hotgemm.load_checkpoint(tmp_path)
    assert sorted(loaded) == ["head.bias", "head.weight", "up.bias", "up.weight"]
    assert loaded["up.weight"].format == expected_format
    # The fp32 scales of integer codes give their last bits to the zero point.
    kept_bits = 15 if expected_format == "int8_weight_only" else 17
    torch.testing.assert_close(loaded["up.weight"].dequantize(torch.float32), expected, rtol=2**-kept_bits, atol=0)
    compressor.decompress_model(model)  # to bf16, for FP4
    torch.testing.assert_close(loaded["up.weight"].dequantize(torch.float32), layer.weight.float(), rtol=2**-6, atol=0)


@pytest.mark.parametrize("block", [(128, 128), None])
def test_what_transformers_writes_in_fp8(tmp_path, block):
    transformers = pytest.importorskip("transformers")
    packers = pytest.importorskip("transformers.integrations.finegrained_fp8")
    config = transformers.FineGrainedFP8Config(weight_block_size=block)
    matrix = torch.randn(256, 384) * torch.arange(1, 385) * torch.arange(1, 257)[:, None]
    written = packers.Fp8Quantize(types.SimpleNamespace(quantization_config=config)).convert({"a.weight": [matrix]})
    sample = Sample(config.to_dict(), {name.removeprefix("a."): tensor for name, tensor in written.items()})
    assert error(sample.matrix(tmp_path), matrix.double()) < 0.03


@pytest.mark.parametrize("linear_class", ["bitlinear", "autobitlinear", "autobitlinear unpacked"])
@torch.compiler.set_stance("force_eager")
def test_what_transformers_computes_for_bitnet(tmp_path, device, linear_class):
    bitnet = pytest.importorskip("transformers.integrations.bitnet")
    values = torch.randint(-1, 2, (24, 100))
    parts = {"weight_scale": torch.tensor([3.0]), "bias": torch.randn(24) * 8, "rms_norm.weight": torch.rand(100) + 1}
    words = bitnet.pack_weights(values.clone())
    make = bitnet.BitLinear if linear_class == "bitlinear" else bitnet.AutoBitLinear
    theirs = make(100, 24, True, dtype=torch.float32, use_rms_norm=True, rms_norm_eps=0.25)
    theirs.load_state_dict(parts | {"weight": words if linear_class == "bitlinear" else values.float()})

    settings = {"linear_class": linear_class.split()[0], "use_rms_norm": True, "rms_norm_eps": 0.25}
    sample = checkpoints.bitnet().changed(settings, weight=values.float() if " " in linear_class else words, **parts)
    with pytest.warns(UserWarning, match=r"rms_norm=.*0\.25"):
        loaded = hotgemm.load_checkpoint(sample.save(tmp_path), device)
    weight, bias, gain = (loaded[f"{LAYER}.{part}"] for part in ("weight", "bias", "rms_norm.weight"))
    x = torch.randn(4, 100).half()
    ours = hotgemm.linear(x.to(device), weight, bias, rms_norm=(gain, 0.25))
    assert error(ours.cpu(), theirs(x.float()).double()) < 0.01
