import copy
import io

import pytest
import torch
from support import assert_same, error
from tiny_models import (
    DEPTH,
    FUSED_PRODUCTS,
    SEPARATE_PRODUCTS,
    Products,
    accelerated,
    assert_within_rounding,
    chain_of,
    count_products,
    dequantized,
    exact_logits,
    logits,
    prompt,
    tiny,
    transformers,
)
from torch import nn

import hotgemm

pytestmark = pytest.mark.filterwarnings("ignore:hotgemm. quantize=.ternary")

FORMATS = ["int4", "ternary", "int8", "fp8", "fp8_block"]


def bytes_held(model):
    tensors = list(model.parameters())
    tensors += [merged.weight for layer in model.model.layers for merged in getattr(layer, "merged", None) or ()]
    held = end = 0
    for start, size in sorted((each.untyped_storage().data_ptr(), each.untyped_storage().nbytes()) for each in tensors):
        held, end = held + max(0, start + size - max(start, end)), max(end, start + size)
    return held


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_nothing_runs_between_the_products_but_attention(quantize, hopper):
    model = accelerated(tiny(hopper), quantize=quantize)
    with Products() as products:
        logits(model)
    ours = [index for index, name in enumerate(products.names) if name.startswith("hotgemm::")]
    assert ours[1:5] == list(range(ours[1], ours[1] + 4))


@pytest.mark.parametrize(
    "changes",
    [
        {"attention_bias": True, "mlp_bias": True},
        {"hidden_act": "gelu_pytorch_tanh", "dtype": torch.float16},
        {"family": "mistral", "sliding_window": 2},
        {"attn_implementation": "eager"},
    ],
    ids=str,
)
def test_variants_of_a_layer(changes, hopper):
    original = tiny(hopper, **changes)
    model = accelerated(original)
    assert count_products(model) == FUSED_PRODUCTS
    assert_within_rounding(model, original)


@pytest.mark.parametrize("quantize", FORMATS)
def test_quantize_leaves_the_head_and_fuses_the_rest(quantize, hopper):
    original = tiny(hopper, "qwen2", hidden_size=128, head_dim=64)
    model = accelerated(original, quantize=quantize)
    assert model.lm_head.weight.dtype is torch.bfloat16
    assert isinstance(model.lm_head.weight, nn.Parameter)
    k_proj, dense = (each.model.layers[1].self_attn.k_proj.weight for each in (model, original))
    assert_same(k_proj.state_dict(), hotgemm.quantize(dense, quantize).state_dict())
    assert count_products(model) == FUSED_PRODUCTS
    rounding_of_x = {"int4": 0.03, "ternary": 0.06, "int8": 0.06}.get(quantize, 0.25)
    assert error(logits(model), exact_logits(dequantized(model, original))) < rounding_of_x


def test_blocks_of_scales_that_do_not_line_up_are_left_unmerged(hopper):
    model = tiny(hopper)
    assert "blocks of scales" in hotgemm.accelerate(model, quantize="fp8_block").left["model.layers.0"]
    assert chain_of(model) == "n n n r na r " * DEPTH + "n"


def test_a_second_call_changes_nothing_and_a_third_can_quantize(hopper):
    model = tiny(hopper)
    first = hotgemm.accelerate(model)
    before, addresses = logits(model), [each.data_ptr() for each in model.parameters()]
    assert hotgemm.accelerate(model) == first
    assert [each.data_ptr() for each in model.parameters()] == addresses
    assert_same(logits(model), before)
    hotgemm.accelerate(model, quantize="int4")
    assert count_products(model) == FUSED_PRODUCTS
    assert all(isinstance(merged.weight, hotgemm.QuantizedWeight) for merged in model.model.layers[0].merged)


def test_there_is_no_second_copy_and_the_parameters_stay(hopper, tmp_path):
    model = tiny(hopper, "qwen2", tie_word_embeddings=True)
    parameters, size, state = list(model.parameters()), bytes_held(model), copy.deepcopy(model.state_dict())
    hotgemm.accelerate(model)
    assert bytes_held(model) == size
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same(model.state_dict(), state)
    model.save_pretrained(tmp_path)
    assert_same(transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(hopper).state_dict(), state)


def test_restore(hopper):
    original = tiny(hopper, "qwen2")
    model = accelerated(original)
    assert "nn.Linear again (15)" in str(hotgemm.restore(model))
    assert [type(each) for each in model.modules()] == [type(each) for each in original.modules()]
    assert [vars(each).keys() for each in model.modules()] == [vars(each).keys() for each in original.modules()]
    assert all(each.untyped_storage().resizable() for each in model.parameters())
    model.load_state_dict(original.state_dict())
    assert_same(logits(model), logits(original))


def test_restore_keeps_quantized_layers_working(hopper):
    model = accelerated(tiny(hopper, "qwen2"), quantize="int4")
    before = logits(model)
    assert "quantized" in hotgemm.restore(model).left["model.layers.0.mlp.up_proj"]
    assert error(logits(model), before.double()) < 0.03


def through_pickle(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def reloaded(model, assign):
    model.load_state_dict({name: each.clone() for name, each in model.state_dict().items()}, assign=assign)
    return model


UNLINKINGS = {
    "to a dtype and back": lambda model: model.to(torch.float32).to(torch.bfloat16),
    "to the CPU and back": lambda model: (device := model.device, model.cpu().to(device))[1],
    "deepcopy": copy.deepcopy,
    "pickle": through_pickle,
    "load_state_dict": lambda model: reloaded(model, assign=False),
    "load_state_dict with assign": lambda model: reloaded(model, assign=True),
}


@pytest.mark.parametrize("quantize", [None, "int4"])
@pytest.mark.parametrize("unlink", UNLINKINGS.values(), ids=UNLINKINGS)
def test_projections_are_merged_again(unlink, quantize, hopper):
    model = accelerated(tiny(hopper, "qwen2").to(torch.bfloat16), quantize=quantize)
    before = logits(model)
    model = unlink(model)
    layer = model.model.layers[0]
    assert layer.self_attn.q_proj.bias.data_ptr() == layer.merged[0].bias.data_ptr()
    if quantize is None:
        assert layer.mlp.gate_proj.weight.data_ptr() == layer.merged[1].weight.data_ptr()
    else:
        assert layer.mlp.up_proj.stored is layer.merged[1].weight
    assert count_products(model) == FUSED_PRODUCTS
    assert_same(logits(model), before)


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_another_models_state_takes_effect(quantize, hopper):
    model, other = (accelerated(tiny(hopper, "qwen2"), quantize=quantize) for _ in range(2))
    model.load_state_dict(other.state_dict())
    assert_same(logits(model), logits(other))


def test_a_quantized_layer_refuses_a_dense_state(hopper):
    original = tiny(hopper)
    with pytest.raises(RuntimeError, match=r"q_proj\.weight is quantized"):
        accelerated(original, quantize="int4").load_state_dict(original.state_dict())


@pytest.mark.parametrize(
    "update",
    [
        lambda layer: layer.weight.data.neg_(),
        lambda layer: setattr(layer.weight, "data", -layer.weight.data),
        lambda layer: setattr(layer, "weight", nn.Parameter(-layer.weight.data)),
    ],
    ids=["in place", "new data", "new parameter"],
)
def test_a_changed_weight_is_used(update, hopper):
    original = tiny(hopper)
    model = accelerated(original)
    for each in (model, original):
        update(each.model.layers[0].self_attn.v_proj)
    if hopper == "cuda":
        torch.cuda.synchronize()
    addresses = [each.data_ptr() for each in model.parameters()]
    assert_within_rounding(model, original)
    assert [each.data_ptr() for each in model.parameters()] == addresses
    with torch.inference_mode():
        hotgemm.accelerate(model)
        assert count_products(model) == FUSED_PRODUCTS
    assert not any(each.is_inference() for each in model.parameters())
    assert_within_rounding(model, original)


def test_a_model_made_in_inference_mode(hopper):
    with torch.inference_mode():
        model = tiny(hopper)
        before = logits(model)
        hotgemm.accelerate(model)
        assert count_products(model) == FUSED_PRODUCTS
        assert error(logits(model), before.double()) < 0.03


def test_gradients_come_from_unmerged_layers(hopper):
    original = tiny(hopper, "qwen2")
    model = accelerated(original)
    with Products() as products:
        loss = model(prompt(model), labels=prompt(model)).loss
    assert (len(products.calls), products.promises()) == (SEPARATE_PRODUCTS, {False})
    loss.backward()
    original(prompt(model), labels=prompt(model)).loss.backward()
    for ours, theirs in zip(model.parameters(), original.parameters(), strict=True):
        assert error(ours.grad, theirs.grad.double()) < 0.1


@pytest.mark.parametrize("quantize", [None, "int4"])
@pytest.mark.parametrize("part", ["self_attn", "self_attn.k_proj", "input_layernorm", "mlp", "mlp.act_fn"])
def test_a_later_hook_is_called(part, quantize, hopper):
    model, seen = accelerated(tiny(hopper, "qwen2"), quantize=quantize), []
    before = logits(model)
    with model.model.layers[0].get_submodule(part).register_forward_hook(lambda *_: seen.append(part)):
        assert error(logits(model), before.double()) < 0.03
    assert seen == [part]
    assert count_products(model) == FUSED_PRODUCTS


def test_hidden_states_and_attentions_are_those_of_transformers(hopper):
    original = tiny(hopper, attn_implementation="eager")
    model = accelerated(original)
    for output in ("hidden_states", "attentions"):
        with torch.no_grad():
            ours, theirs = (each(prompt(model), **{f"output_{output}": True})[output] for each in (model, original))
        assert all(error(found, expected.double()) < 0.03 for found, expected in zip(ours, theirs, strict=True))
    assert count_products(model) == FUSED_PRODUCTS


def test_the_report_says_what_was_left_and_why(hopper):
    model = tiny(hopper, num_hidden_layers=4)
    hooked, offloaded, tied, _ = model.model.layers
    hooked.mlp.up_proj.register_forward_pre_hook(lambda *_: None)
    offloaded.self_attn.o_proj.forward = offloaded.self_attn.o_proj.forward
    tied.self_attn.v_proj.weight = tied.self_attn.k_proj.weight
    report = hotgemm.accelerate(model, quantize="int8")
    assert "hook" in report.left["model.layers.0.mlp.up_proj"]
    assert "offloading" in report.left["model.layers.1.self_attn.o_proj"]
    assert "tied" in report.left["model.layers.2"]
    assert "output layer" in report.changed["lm_head"]
    assert "fused into four products (1): model.layers.3\n" in str(report)
    assert tied.self_attn.v_proj.weight is tied.self_attn.k_proj.weight
    assert logits(model).isfinite().all()


@pytest.mark.parametrize("order", ["before", "after", "after quantizing"])
def test_lora_keeps_its_effect(order, hopper):
    peft = pytest.importorskip("peft")
    original = tiny(hopper)
    model = copy.deepcopy(original) if order == "before" else accelerated(original)
    if order == "after quantizing":
        hotgemm.accelerate(model, quantize="int4")
        original = dequantized(model, original)
    for each in (model, original):
        torch.manual_seed(1)
        peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False), each)
    if order == "before":
        report = hotgemm.accelerate(model)
        assert "LoRA" in report.left["model.layers.0.self_attn.v_proj.lora_A.default"]
        assert "adapter" in report.left["model.layers.0"]
        assert report.changed["model.layers.0.self_attn.v_proj.base_layer"] == "runs hotgemm"
    assert chain_of(model) == "- - - - na r " * DEPTH + "n"
    assert error(logits(model), logits(original).double()) < 0.03


def test_off_hopper_pytorch_runs_sixteen_bit_layers():
    original = tiny("cpu")
    model = copy.deepcopy(original)
    report = hotgemm.accelerate(model)
    assert not report.changed
    assert "Hopper" in report.left["lm_head"]
    assert_same(logits(model), logits(original))


def test_a_model_is_fused_when_it_arrives_in_sixteen_bits(hopper):
    model = accelerated(tiny("cpu", dtype=torch.float32))
    assert count_products(model.to(hopper)) == 0
    assert count_products(model.bfloat16()) == FUSED_PRODUCTS


def test_any_module(hopper):
    class Special(nn.Linear):
        pass

    encoder = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    original = nn.Sequential(nn.Linear(24, 32), nn.ReLU(), Special(32, 32), encoder).to(hopper, torch.float16).eval()
    model, x = copy.deepcopy(original), torch.randn(2, 3, 24, device=hopper, dtype=torch.float16)
    report = hotgemm.accelerate(model)
    assert list(report.changed) == ["0"]
    assert report.left["2"] == "a Special, not a plain nn.Linear"
    with torch.no_grad():
        with Products() as products:
            model[0](x)
        assert (len(products.calls), products.promises()) == (1, {True})
        assert error(model(x), original(x).double()) < 0.01


def test_a_quantized_layer_takes_fp32(device):
    layer, x = nn.Linear(64, 24, device=device), torch.randn(3, 64, device=device)
    hotgemm.accelerate(layer, quantize="int4")
    y = layer(x)
    assert y.dtype is torch.float32
    assert error(y, x.double() @ layer.weight.dequantize().double().T + layer.bias) < 0.01


def test_another_family_has_its_layers_switched(hopper):
    original = tiny(hopper, "gpt_neox")
    model = accelerated(original)
    assert count_products(model) == 4 * DEPTH + 1
    assert_within_rounding(model, original)
    report = hotgemm.accelerate(model, quantize="int4")
    assert sum("output layer" in outcome for outcome in report.changed.values()) == 1


def test_wrong_arguments_change_nothing():
    layer = nn.Linear(8, 8)
    with pytest.raises(ValueError, match="quantize must be None or one of int4"):
        hotgemm.accelerate(layer, quantize="int3")
    assert type(layer) is nn.Linear
    with pytest.raises(TypeError, match="but is str"):
        hotgemm.accelerate("gpt2")
