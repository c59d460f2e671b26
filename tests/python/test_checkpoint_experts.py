"""Quantized experts in checkpoints, stored one by one or stacked. Each stack holds exactly what the file means."""

import cProfile
import functools
import json
import pstats
import types
import weakref
from dataclasses import dataclass, field

import expert_layer
import pytest
import random_layers
import torch
import torch.nn.functional as F
from random_layers import WRITERS, fp8_blocks, gpt_oss, gptq, modelopt_fp8, modelopt_nvfp4
from safetensors.torch import save_file
from support import assert_same, error
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import hotgemm

pytestmark = pytest.mark.filterwarnings("error:hotgemm", "ignore:hotgemm.*keeps them in 16 bits")

PREFIX = "model.layers.0.mlp.experts"
GATE_UP, DOWN = f"{PREFIX}.gate_up_proj", f"{PREFIX}.down_proj"
USUAL, MIXTRAL = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")
HIDDEN, INNER = 64, 128


@dataclass
class Layer:
    """A checkpoint of one layer of experts, and the stacks that it means."""

    settings: dict
    tensors: dict
    gate_up: torch.Tensor
    down: torch.Tensor
    config: dict = field(default_factory=dict)

    def save(self, folder):
        (folder / "config.json").write_text(json.dumps(self.config | {"quantization_config": self.settings}))
        (folder / "model.safetensors").unlink(missing_ok=True)
        tensors = {key: each.clone(memory_format=torch.contiguous_format) for key, each in self.tensors.items()}
        save_file(tensors, folder / "model.safetensors")
        return folder

    def load(self, folder, device="cpu"):
        return hotgemm.load_checkpoint(self.save(folder), device, stack_experts=True)

    def replace(self, name, parts):
        self.tensors = {key: each for key, each in self.tensors.items() if not key.startswith(f"{PREFIX}.{name}.")}
        self.tensors |= {f"{PREFIX}.{name}.{part}": each for part, each in parts.items()}

    def assert_held_by(self, gate_up, down):
        for weight, expected in ((gate_up, self.gate_up), (down, self.down)):
            assert_same(weight.dequantize(torch.float32).cpu(), expected)


def one_by_one(write, count=3, names=USUAL, hidden=HIDDEN, inner=INNER):
    tensors, gate_ups, downs = {}, [], []
    for expert in range(count):
        *upward, down = written = [write(inner, hidden) for _ in names[:-1]] + [write(hidden, inner)]
        for name, (sample, _) in zip(names, written, strict=True):
            tensors |= {f"{PREFIX}.{expert}.{name}.{part}": each for part, each in sample.parts.items()}
        gate_ups.append(torch.cat([matrix for _, matrix in upward]))
        downs.append(down[1])
    return Layer(sample.settings, tensors, torch.stack(gate_ups), torch.stack(downs))


def as_parameter(name, part):
    return f"{name}{part.removeprefix('weight')}" if part.startswith("weight") else f"{name}_{part}"


def stacked(write, count=3, names=(GATE_UP, DOWN), key=as_parameter, hidden=HIDDEN, inner=INNER):
    tensors, stacks = {}, []
    for name, shape in zip(names, [(2 * inner, hidden), (hidden, inner)], strict=True):
        samples, matrices = zip(*(write(*shape) for _ in range(count)), strict=True)
        tensors |= {key(name, part): torch.stack([each.parts[part] for each in samples]) for part in samples[0].parts}
        stacks.append(torch.stack(matrices))
    return Layer(samples[0].settings, tensors, *stacks)


def gate_rows_first(interleaved):
    return torch.cat([interleaved[:, ::2], interleaved[:, 1::2]], 1)


def routed(device, hidden=HIDDEN):
    """x, ids and weights, for three experts."""
    ids = torch.tensor([[0, 2], [1, 0], [2, 1]], device=device)
    return torch.randn(3, hidden, device=device).half(), ids, torch.rand(3, 2, device=device)


# One by one


@pytest.mark.parametrize("write", WRITERS)
def test_experts_stored_one_by_one(tmp_path, device, write):
    """Every projection has a tensor scale of its own, where the format has one."""
    layer = one_by_one(write)
    loaded = layer.load(tmp_path, device)
    assert {key: weight.format for key, weight in loaded.items()} == dict.fromkeys([GATE_UP, DOWN], WRITERS[write])
    layer.assert_held_by(*loaded.values())


def test_experts_are_in_the_order_of_their_numbers_and_w3_is_up(tmp_path):
    layer = one_by_one(gptq, count=12, names=MIXTRAL)
    layer.assert_held_by(*layer.load(tmp_path).values())


def test_experts_stay_apart_unless_stacks_are_asked_for(tmp_path):
    layer = one_by_one(modelopt_nvfp4)
    loaded = hotgemm.load_checkpoint(layer.save(tmp_path))
    assert len(loaded) == 9
    assert_same(loaded[f"{PREFIX}.2.up_proj.weight"].dequantize(torch.float32), layer.gate_up[2, INNER:])


def test_experts_without_a_gate(tmp_path):
    layer = one_by_one(modelopt_fp8, names=USUAL[1:])
    loaded = layer.load(tmp_path)
    layer.assert_held_by(loaded[f"{PREFIX}.up_proj"], loaded[DOWN])


def test_gate_and_up_that_meet_inside_a_block_of_scales(tmp_path, device):
    layer = one_by_one(fp8_blocks, inner=160)
    layer.tensors[f"{PREFIX}.1.up_proj.bias"] = bias = torch.randn(160).half()
    gate_up, down, gate_up_bias = layer.load(tmp_path, device).values()
    assert gate_up.format == down.format == "fp8_block"
    padded = F.pad(layer.gate_up.unflatten(1, (2, 160)), (0, 0, 0, 96)).flatten(1, 2)
    assert_same(gate_up.dequantize(torch.float32).cpu(), padded)
    assert_same(down.dequantize(torch.float32).cpu(), F.pad(layer.down, (0, 96)))

    (x, ids, weights), biases = routed(device), torch.zeros(3, 320, device=device)
    biases[1, 160:] = bias
    expected = expert_layer.exact(x, layer.gate_up.to(device), layer.down.to(device), ids, weights, gate_up_bias=biases)
    assert error(hotgemm.experts(x, gate_up, down, ids, weights, gate_up_bias=gate_up_bias), expected) < 0.08


def test_each_expert_keeps_its_own_activation_order(tmp_path, device):
    layer = one_by_one(gptq)
    for expert in (0, 2):  # the columns of expert 1 are in order
        groups = torch.randperm(HIDDEN) // 32
        for name, rows in zip(USUAL, layer.gate_up[expert].chunk(2), strict=False):
            sample, rows[:] = gptq(INNER, HIDDEN, groups=groups)
            layer.replace(f"{expert}.{name}", sample.parts)
        sample, layer.down[expert] = gptq(HIDDEN, INNER, groups=torch.randperm(INNER) // 32)
        layer.replace(f"{expert}.down_proj", sample.parts)
    gate_up, down = layer.load(tmp_path, device).values()
    layer.assert_held_by(gate_up, down)
    x, ids, weights = routed(device)
    expected = expert_layer.exact(x, layer.gate_up.to(device), layer.down.to(device), ids, weights)
    assert error(hotgemm.experts(x, gate_up, down, ids, weights), expected) < 0.003


def test_experts_that_differ_in_bits_and_groups_share_the_finest(tmp_path):
    layer = one_by_one(functools.partial(gptq, size=64))
    layer.settings["dynamic"] = {r".*\.1\.down_proj": {"bits": 8, "group_size": 32}}
    sample, layer.down[1] = gptq(HIDDEN, INNER, bits=8)
    layer.replace("1.down_proj", sample.parts)
    stacks = layer.load(tmp_path).values()
    assert [(each.format, each.group_size) for each in stacks] == [("int4", None), ("int8_weight_only", 32)]
    layer.assert_held_by(*stacks)


@pytest.mark.parametrize("cause", ["same column order", "only some are quantized"])
def test_what_no_stack_can_hold_is_dequantized_with_a_warning(tmp_path, cause):
    layer = one_by_one(gptq)
    sample, matrix = gptq(INNER, HIDDEN, groups=torch.randperm(HIDDEN) // 32)
    layer.gate_up[1, INNER:] = matrix
    layer.replace("1.up_proj", sample.parts if "order" in cause else {"weight": matrix.half()})
    with pytest.warns(UserWarning, match=f"dequantized to torch.float16.*{cause}"):
        gate_up, down = layer.load(tmp_path).values()
    assert_same(gate_up, layer.gate_up.half())
    assert down.format == "int4"


def test_one_entry_of_modelopts_table_may_name_all_the_experts(tmp_path):
    layer = one_by_one(modelopt_nvfp4)
    layer.settings |= {"quant_algo": "MIXED_PRECISION", "quantized_layers": {PREFIX: {"quant_algo": "NVFP4"}}}
    layer.assert_held_by(*layer.load(tmp_path).values())
    assert len(hotgemm.load_checkpoint(tmp_path)) == 9


# Stacked


@pytest.mark.parametrize("write", [each for each in WRITERS if each is not random_layers.bitnet])
def test_experts_stored_stacked(tmp_path, write):
    layer = stacked(write, key=lambda name, part: f"{name}.{part}")
    loaded = hotgemm.load_checkpoint(layer.save(tmp_path))
    layer.assert_held_by(loaded[f"{GATE_UP}.weight"], loaded[f"{DOWN}.weight"])


@pytest.mark.parametrize("model_type", ["llama4", "gpt_oss"])
@pytest.mark.parametrize(("hidden", "inner"), [(64, 128), (64, 64), (256, 32)])
def test_modelopts_stacks_have_k_on_the_middle_axis(tmp_path, model_type, hidden, inner):
    overall = torch.tensor(2.0**-11)
    layer = stacked(
        functools.partial(modelopt_nvfp4, overall=overall),
        key=lambda name, part: name if part == "weight" else f"{name}_{part}",
        hidden=hidden,
        inner=inner,
    )
    layer.tensors = {key: each.mT if each.dim() == 3 else overall for key, each in layer.tensors.items()}
    layer.tensors[f"{DOWN}_input_scale"] = torch.ones(())
    layer.config = {"model_type": model_type}
    if model_type == "gpt_oss":
        layer.gate_up = gate_rows_first(layer.gate_up)
    loaded = layer.load(tmp_path)
    layer.assert_held_by(loaded[GATE_UP], loaded[DOWN])


@pytest.mark.parametrize("is_openais", [False, True])
def test_gpt_oss(tmp_path, device, is_openais):
    names = ["block.0.mlp.mlp1", "block.0.mlp.mlp2"] if is_openais else [GATE_UP, DOWN]
    key = (lambda name, part: f"{name}_{part.replace('_', '.')}") if is_openais else as_parameter
    layer, biases = stacked(gpt_oss, names=names, key=key), (torch.randn(3, 2 * INNER), torch.randn(3, HIDDEN))
    layer.tensors |= {f"{name}_bias": bias for name, bias in zip(names, biases, strict=True)}
    layer.settings, layer.gate_up = None if is_openais else layer.settings, gate_rows_first(layer.gate_up)
    loaded = layer.load(tmp_path, device)
    layer.assert_held_by(*(loaded.pop(name + "_weight" * is_openais) for name in names))
    expected = {f"{names[0]}_bias": gate_rows_first(biases[0]), f"{names[1]}_bias": biases[1]}
    assert_same({key: each.cpu() for key, each in loaded.items()}, expected)


def test_the_worked_example_of_gpt_oss(tmp_path, device):
    """gate_up is zero, so its bias is the activation's input. down is the identity, and its bias is weighted too."""
    blocks = torch.zeros(1, 32, 1, 16, dtype=torch.uint8)
    blocks[0, range(3), 0, [0, 0, 1]] = torch.tensor([0x02, 0x20, 0x02]).byte()
    tensors = {
        f"{GATE_UP}_blocks": torch.zeros(1, 64, 1, 16).byte(),
        f"{GATE_UP}_scales": torch.full((1, 64, 1), 127).byte(),
        f"{GATE_UP}_bias": F.pad(torch.tensor([[1.0, 2, 9, -8, -9, 3]]), (0, 58)),
        f"{DOWN}_blocks": blocks,
        f"{DOWN}_scales": torch.full((1, 32, 1), 127).byte(),
        f"{DOWN}_bias": torch.eye(32)[3:4],
    }
    gate_up, down, first, second = Layer({"quant_method": "mxfp4"}, tensors, None, None).load(tmp_path, device).values()
    x = torch.ones(1, 32, device=device).bfloat16()
    routing = torch.zeros(1, 1, device=device).int(), torch.full((1, 1), 0.5, device=device)
    keywords = {"activation": hotgemm.ClampedSwiGLU(7, 1.702, 1), "gate_up_bias": first, "down_bias": second}
    found = hotgemm.experts(x, gate_up, down, *routing, **keywords)[0, :4].float().cpu()
    torch.testing.assert_close(found, torch.tensor([2.53739, -41.99972, -0.000008013, 1]) / 2, rtol=2**-8, atol=0)


@pytest.mark.parametrize(
    ("keywords", "ids", "weights"),
    [
        ({}, [0, 2], [0.7311, 0.2689]),
        ({"renormalize": False}, [0, 2], [0.6439, 0.2369]),
        ({"score": "sigmoid", "bias": [0, 0.3, 0, 0], "groups": (1, 1), "scale": 2.5}, [0, 1], [1.5947, 0.9053]),
    ],
    ids=["Mixtral and gpt-oss", "Qwen3-MoE", "DeepSeek-V3"],
)
def test_the_worked_examples_of_routers(device, keywords, ids, weights):
    bias = {"bias": torch.tensor(keywords["bias"], device=device)} if "bias" in keywords else {}
    found = hotgemm.route(torch.tensor([2.0, 0, 1, -1], device=device), 2, **keywords | bias)
    assert (found[0].tolist(), found[1].tolist()) == (ids, pytest.approx(weights, abs=1e-4))


def test_llm_compressor_calls_the_halves_of_gpt_osss_matrix_gate_and_up(tmp_path):
    layer = one_by_one(random_layers.compressed_nvfp4)
    layer.config, layer.gate_up = {"model_type": "gpt_oss"}, gate_rows_first(layer.gate_up)
    layer.assert_held_by(*layer.load(tmp_path).values())


@pytest.mark.parametrize(
    ("write", "settings", "prefix"),
    [
        (gptq, {}, PREFIX),
        (gptq, {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"}, PREFIX),
        (random_layers.compressed_nvfp4, {"provider": "auto-round"}, PREFIX),
        (random_layers.compressed_nvfp4, {}, f"{PREFIX}.experts"),
    ],
    ids=["GPTQ", "AutoRound", "AutoRound as compressed-tensors", "older llm-compressor"],
)
def test_other_writers_store_gpt_osss_true_gate_and_up(tmp_path, write, settings, prefix):
    layer = one_by_one(write)
    layer.config, layer.settings = {"model_type": "gpt_oss"}, layer.settings | settings
    layer.tensors = {key.replace(PREFIX, prefix): each for key, each in layer.tensors.items()}
    layer.assert_held_by(*layer.load(tmp_path).values())


# Beside transformers


def test_transformers_reads_gpt_oss_alike(tmp_path):
    read = pytest.importorskip("transformers.integrations.mxfp4").convert_moe_packed_tensors
    layer = stacked(gpt_oss)
    gate_up, down = (read(layer.tensors[f"{each}_blocks"], layer.tensors[f"{each}_scales"]) for each in (GATE_UP, DOWN))
    layer.gate_up, layer.down = gate_rows_first(gate_up.mT).float().cpu(), down.mT.float().cpu()
    layer.assert_held_by(*layer.load(tmp_path).values())


def read_by_transformers(codes, scales):
    library = pytest.importorskip("transformers.integrations.finegrained_fp8")
    read = library.Fp8Dequantize(None).convert({"weight": [codes], "weight_scale_inv": [scales]})
    return tree_leaves(read)[0]  # in a list or not, by the version


def test_transformers_reads_deepseeks_fp4_alike(tmp_path):
    layer = one_by_one(random_layers.deepseek_fp4, count=1, names=MIXTRAL)
    expected = read_by_transformers(*(layer.tensors[f"{PREFIX}.0.w2.{part}"] for part in ("weight", "scale")))
    assert_same(layer.load(tmp_path)[DOWN].dequantize(torch.float32)[0], expected.float())


@pytest.mark.parametrize("block", [(128, 128), None])
def test_the_stacks_that_transformers_writes_in_fp8(tmp_path, block):
    config = pytest.importorskip("transformers").FineGrainedFP8Config(weight_block_size=block)
    library = pytest.importorskip("transformers.integrations.finegrained_fp8")
    dense = {GATE_UP: [torch.randn(3, 256, 256) * torch.arange(256)], DOWN: [torch.randn(3, 256, 128)]}
    tensors = library.Fp8Quantize(types.SimpleNamespace(quantization_config=config)).convert(dense)
    stacks = (read_by_transformers(tensors[key], tensors[f"{key}_scale_inv"]) for key in dense)
    layer = Layer(config.to_dict(), tensors, *stacks)
    layer.assert_held_by(*layer.load(tmp_path).values())


# Refusals


def without(layer, *fragments):
    layer.tensors = {key: each for key, each in layer.tensors.items() if not any(part in key for part in fragments)}
    return layer


def with_tensors(layer, tensors):
    layer.tensors |= tensors
    return layer


def with_projection(name, n, k):
    layer = one_by_one(gptq)
    layer.replace(name, gptq(n, k)[0].parts)
    return layer


def with_a_nan(layer, key, byte):
    layer.tensors[key].view(torch.uint8).view(-1)[-1] = byte
    return layer


DAMAGE = {
    "lack the gate projection of expert 1": lambda: without(one_by_one(gptq), ".1."),
    "as many gate projections as up": lambda: without(one_by_one(gptq), ".2.up_proj"),
    r"down projection of shape \[2, 64, 128\] after one of \[3, 256, 64\]": lambda: without(one_by_one(gptq), "2.down"),
    "must have down projections": lambda: without(stacked(gpt_oss), "down_proj"),
    "all of one shape": lambda: with_projection("1.up_proj", 64, HIDDEN),
    "all have the same shape": lambda: with_projection("1.down_proj", HIDDEN, 64),
    r"both .*0\.gate_proj and .*0\.w1": lambda: with_projection("0.w1", INNER, HIDDEN),
    r"1\.down_proj\.scales is missing": lambda: without(one_by_one(gptq), "1.down_proj.scales"),
    "down_proj_scales holds a NaN": lambda: with_a_nan(stacked(gpt_oss), f"{DOWN}_scales", 255),
    "down_proj_scale holds a NaN": lambda: with_a_nan(stacked(modelopt_nvfp4), f"{DOWN}_scale", 0x7F),
    "down_proj holds a NaN": lambda: with_a_nan(stacked(fp8_blocks), DOWN, 0xFF),
    "down_proj_mask has no meaning": lambda: with_tensors(stacked(gpt_oss), {f"{DOWN}_mask": torch.ones(3)}),
    "down_proj_scales must have shape": lambda: with_tensors(
        stacked(gpt_oss), {f"{DOWN}_scales": torch.ones(2, HIDDEN, 4).byte()}
    ),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damaged_experts_are_refused(tmp_path, cause):
    with pytest.raises(ValueError, match=cause):
        DAMAGE[cause]().load(tmp_path)


# The cost of loading


class PeakBytes(TorchDispatchMode):
    """The most memory that tensors held at once, of those that an operator saw inside the `with` block."""

    def __init__(self):
        super().__init__()
        self.sizes, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        for storage in (each.untyped_storage() for each in tree_leaves((args, result)) if torch.is_tensor(each)):
            self.sizes[storage] = storage.nbytes()
        self.peak = max(self.peak, sum(self.sizes.values()))
        return result


def repeated(layer, count):
    tensors = layer.tensors.items()
    layer.tensors = {key.replace("layers.0", f"layers.{i}"): each for i in range(count) for key, each in tensors}
    return layer


def saved_by_hotgemm(name, count):
    tensors = {}
    for key, shape in ((GATE_UP, (2 * INNER, HIDDEN)), (DOWN, (HIDDEN, INNER))):
        state = hotgemm.quantize(torch.randn(count, *shape), name).state_dict()
        tensors |= {key: state.pop("header")} | {f"{key}_{part}": each for part, each in state.items()}
    return Layer({"quant_method": "hotgemm"}, tensors, None, None)


@pytest.mark.parametrize(
    "make",
    [
        functools.partial(one_by_one, gptq),
        functools.partial(one_by_one, fp8_blocks, inner=160),
        functools.partial(stacked, gpt_oss),
        functools.partial(stacked, fp8_blocks),
        functools.partial(saved_by_hotgemm, "fp8"),
        functools.partial(saved_by_hotgemm, "ternary"),
    ],
    ids=["gptq", "padded blocks", "gpt-oss", "stacked blocks", "our fp8", "our ternary"],
)
def test_loading_holds_at_most_one_layer_beyond_the_model(tmp_path, make):
    repeated(make(16), 2).save(tmp_path)
    with PeakBytes() as memory:
        loaded = hotgemm.load_checkpoint(tmp_path, stack_experts=True)
    model = sum(each.nbytes for each in loaded.values())
    assert model < memory.peak <= model * 3 / 2


def test_the_work_of_loading_grows_linearly(tmp_path):
    def calls(layers, experts):
        repeated(one_by_one(gptq, experts, hidden=32, inner=32), layers).save(tmp_path)
        with cProfile.Profile() as profile:
            hotgemm.load_checkpoint(tmp_path, stack_experts=True)
        return pstats.Stats(profile).total_calls

    calls(1, 1)  # the first load imports and compiles things
    assert max(calls(16, 4), calls(2, 32)) <= 8 * calls(2, 4)
