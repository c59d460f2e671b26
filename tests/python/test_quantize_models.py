"""What `quantize=` rounds and leaves, and what the report and the warnings say."""

import copy
import warnings
import weakref

import pytest
import torch
from support import assert_same, error
from tiny_models import DEPTH, accelerated, chain, chain_of, dequantized, logits, settings, tiny, transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import hotgemm

accelerate = pytest.importorskip("accelerate")

FUSED = "n r na r " * DEPTH + "n"


def quantized_names(model):
    kinds = ("weight", "down_proj")
    modules = model.named_modules()
    return {n for n, each in modules if any(isinstance(getattr(each, k, 0), hotgemm.QuantizedWeight) for k in kinds)}


@pytest.mark.parametrize("group_size", [32, None])
def test_group_size(group_size):
    model = accelerated(tiny("cpu", "mixtral"), quantize="int4", group_size=group_size)
    layer = model.model.layers[0]
    assert layer.self_attn.q_proj.weight.group_size == layer.mlp.experts.gate_up_proj.group_size == group_size


@pytest.mark.parametrize(
    "skip",
    [
        ["down_proj", "layers.0"],
        ("*.down_proj.weight", " model.layers.0. "),
        "down_*, layers.0",
        iter(["mlp.down_proj", "0"]),
    ],
)
def test_skip(skip, hopper):
    model = tiny(hopper)
    report = hotgemm.accelerate(model, quantize="int4", skip=skip)
    assert {name.rpartition(".")[2] for name in quantized_names(model)} == {
        f"{x}_proj" for x in [*"qkvo", "gate", "up"]
    }
    assert all(".1." in name for name in quantized_names(model))
    assert "skip" in report.changed["model.layers.1.mlp.down_proj"]
    assert chain_of(model) == FUSED


@pytest.mark.parametrize(
    ("arguments", "kind", "complaint"),
    [
        ({"quantize": "int4", "skip": ["down"]}, ValueError, "skip has 'down', which names no module"),
        ({"quantize": "int4", "skip": [3]}, TypeError, "skip must be a list"),
        ({"quantize": "int4", "group_size": 48}, ValueError, "group_size must be 32, 64, 128"),
        ({"quantize": "fp8", "group_size": 32}, ValueError, "group_size"),
        ({"group_size": 32}, ValueError, "group_size goes with quantize"),
        ({"skip": ["mlp"]}, ValueError, "skip goes with quantize"),
    ],
)
def test_wrong_arguments_change_nothing(arguments, kind, complaint):
    model = tiny("cpu")
    with pytest.raises(kind, match=complaint):
        hotgemm.accelerate(model, **arguments)
    assert {type(each) for each in model.modules() if isinstance(each, nn.Linear)} == {nn.Linear}


def test_routers_and_heads_are_not_quantized():
    config = transformers.AutoConfig.for_model(**settings("qwen2_moe"))
    model = transformers.AutoModelForSequenceClassification.from_config(config, dtype=torch.bfloat16)
    model.model.layers[0].mlp.gate = nn.Linear(64, 4)
    report = hotgemm.accelerate(model, quantize="int4")
    assert "classifier" in report.left["score"]
    assert all("router" in report.left[f"model.layers.0.mlp.{name}"] for name in ("gate", "shared_expert_gate"))
    assert {"model.layers.0.mlp.experts", "model.layers.0.mlp.shared_expert.gate_proj"} <= quantized_names(model)


def test_ternary_warns_before_it_ruins_a_model():
    layer = nn.Linear(64, 8)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(UserWarning, match="not trained to be ternary"):
            hotgemm.accelerate(layer, quantize="ternary")
        assert type(layer) is nn.Linear
        layer.weight.data = torch.randint(-1, 2, (8, 64)) / 3
        hotgemm.accelerate(layer, quantize="ternary")
    assert layer.weight.format == "ternary"


def test_under_lora_adapters(hopper):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    original = peft.get_peft_model(tiny(hopper), config)
    model = accelerated(original, quantize="int4")
    assert len(quantized_names(model) - {name for name, each in model.named_modules() if hasattr(each, "lora_A")}) == 14
    assert not any("lora" in name for name in quantized_names(model))
    plain = copy.deepcopy(original)
    for name, module in model.named_modules():
        if name.endswith("base_layer"):
            plain.get_submodule(name).weight.data = module.weight.dequantize()
    assert error(logits(model), logits(plain).double()) < 0.03


def test_a_second_call_parts_the_projections_that_an_adapter_keeps_from_fusing(hopper):
    peft = pytest.importorskip("peft")
    model = accelerated(tiny(hopper), quantize="int4")
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False), model)
    layer, before = model.model.layers[0], logits(model)
    assert layer.self_attn.q_proj.is_merged
    hotgemm.accelerate(model)
    assert (layer.self_attn.q_proj.is_merged, layer.mlp.up_proj.is_merged) == (False, True)
    assert error(logits(model), before.double()) < 0.02


@pytest.mark.parametrize("quantize", [None, "int4"])
@pytest.mark.parametrize(("family", "calls"), [("llama", "n r na r "), ("mixtral", "n r n route Enr ")])
def test_under_the_hooks_of_a_device_map(family, calls, quantize, hopper):
    original = tiny(hopper, family)
    model = copy.deepcopy(original)
    places = dict.fromkeys(("model.layers.0", "model.layers.1", "lm_head"), original.device)
    accelerate.hooks.attach_align_device_hook_on_blocks(model, places, dict.fromkeys(places, False))
    assert hasattr(model.model.layers[0].self_attn.q_proj, "_hf_hook")
    hotgemm.accelerate(model, quantize=quantize)
    plain = dequantized(model, original)
    with chain() as (words, promises):
        assert error(logits(model), logits(plain).double()) < 0.03
    assert (" ".join(words), promises) == (calls * DEPTH + "-", {True})
    hotgemm.restore(model)
    assert error(logits(model), logits(plain).double()) < 0.03


def test_the_report_opens_with_the_share_and_the_memory(hopper):
    sixteen_bits = {"device": hopper, "dtype": torch.bfloat16}
    model = nn.Sequential(nn.Embedding(256, 512), nn.Linear(512, 512, bias=False), nn.Conv1d(512, 256, 1, bias=False))
    report = hotgemm.accelerate(model.to(**sixteen_bits))
    assert str(report).startswith("hotgemm runs 50% of the weights' bytes. They took 1.00 MiB, and now take 1.00 MiB.")
    assert report.left == {
        "0.weight": "a table that is looked up, not multiplied",
        "2.weight": "Conv1d is no linear layer",
    }
    report = hotgemm.accelerate(model, quantize="int4")
    nbytes = model[1].weight.nbytes
    assert (report.bytes_before, report.bytes_after, report.share) == (2**20, 2**19 + nbytes, nbytes / (2**19 + nbytes))
    assert hotgemm.restore(model).share == report.share


# from_pretrained


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen2_moe", "gpt_oss", "granitemoe"])
@pytest.mark.filterwarnings("error:hotgemm")
def test_rounding_while_loading_equals_rounding_afterwards(family, hopper, tmp_path):
    original, arguments = tiny(hopper, family), {"quantize": "int4", "group_size": 32, "skip": ["1.*attn"]}
    original.save_pretrained(tmp_path)
    model, expected = (
        hotgemm.from_pretrained(tmp_path, device_map=hopper, **arguments),
        accelerated(original, **arguments),
    )
    assert_same(model.state_dict(), expected.state_dict())
    assert_same(logits(model), logits(expected))
    model.save_pretrained(tmp_path / "again")
    assert_same(hotgemm.from_pretrained(tmp_path / "again", device_map=hopper).state_dict(), model.state_dict())


def test_rounding_while_loading_spares_a_router_in_fp32(tmp_path):
    (original := tiny("cpu", "hunyuan_v1_moe", num_experts=4, moe_topk=2)).save_pretrained(tmp_path)
    key = "model.layers.0.mlp.gate.wg.weight"
    assert original.get_parameter(key).dtype is torch.float32
    assert_same(hotgemm.from_pretrained(tmp_path, quantize="int4").get_parameter(key), original.get_parameter(key))


def test_the_sixteen_bit_model_is_never_held_whole(tmp_path):
    class Alive(TorchDispatchMode):
        """Finds the most stacks of experts that had memory at once."""

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.shape == (4, 64, 64) and not result.is_meta:
                storage = result.untyped_storage()
                if result.dtype is torch.bfloat16 and storage.nbytes() == result.nbytes:
                    stacks.add(storage)
                    counts.append(len(stacks))
            return result

    stacks, counts = weakref.WeakSet(), []
    tiny("cpu", "mixtral", num_hidden_layers=6).save_pretrained(tmp_path)
    with Alive():
        hotgemm.from_pretrained(tmp_path, quantize="int4")
    assert len(counts) >= 6
    assert max(counts) <= 2


def test_a_device_map_counts_the_rounded_size_and_offloads_sixteen_bits(tmp_path):
    (original := tiny("cpu")).save_pretrained(tmp_path)
    room = {"max_memory": {"cpu": int(0.7 * original.get_memory_footprint())}, "offload_folder": tmp_path / "disk"}
    assert len(quantized_names(hotgemm.from_pretrained(tmp_path, quantize="int4", device_map="auto", **room))) == 14
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    with pytest.warns(UserWarning, match=r"(?s)PyTorch still runs \d+% .* offloading"):
        model = hotgemm.from_pretrained(
            tmp_path, quantize="int4", device_map=places | {"model.layers.1": "disk"}, **room
        )
    assert len(quantized_names(model)) == 7
    assert error(logits(model), logits(dequantized(model, original)).double()) < 0.03


def test_it_warns_when_quantize_does_nothing(tmp_path):
    tiny("cpu").save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="quantize='int4' did nothing, as no layer"):
        model = hotgemm.from_pretrained(tmp_path, quantize="int4", skip=["layers"])
    assert not hasattr(model.config, "quantization_config")
    hotgemm.from_pretrained(tmp_path, quantize="int8").save_pretrained(tmp_path / "int8")
    with pytest.warns(UserWarning, match="did nothing, as the checkpoint is quantized already"):
        hotgemm.from_pretrained(tmp_path / "int8", quantize="int4")


def test_it_warns_when_much_is_left(hopper, tmp_path):
    tiny("cpu", "llama4_text", num_local_experts=8, intermediate_size_mlp=64).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="Llama4TextExperts is outside transformers' experts interface"):
        hotgemm.from_pretrained(tmp_path, device_map=hopper)


def test_a_weight_of_the_wrong_shape_is_not_rounded(tmp_path):
    model = tiny("cpu")
    model.config.intermediate_size = 64
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"_proj.weight must have shape \[64, 64\]"):
        hotgemm.from_pretrained(tmp_path, quantize="int4")
