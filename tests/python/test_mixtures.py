"""Models with experts: their routers, their stacks under other libraries, and their checkpoints."""

import copy
import io
import json

import pytest
import safetensors.torch
import torch
from support import assert_same, error
from test_architectures import assert_round_trips, export
from test_generate import Graphs
from test_pretrained import awq, edit_config, fp8, gptq, w4a16
from tiny_models import MIXTURES, accelerated, chain, chain_of, dequantized, logits, prompt, tiny, transformers
from torch import nn

import hotgemm
from hotgemm._models import mixture
from hotgemm._quantized.formats import FORMATS

ROUNDING = 0.04
FUSED = "n r n route Enr n"
dense_and_quantized = pytest.mark.parametrize("quantize", [None, "int4"])


def pair(device, quantize=None, family="qwen3_moe", **changes):
    original = tiny(device, family, **{"num_hidden_layers": 1} | changes)
    model = accelerated(original, quantize=quantize)
    return model, dequantized(model, original)


def assert_close(model, plain):
    assert error(logits(model), logits(plain).double()) < ROUNDING


GROUPS = {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
ROUTERS = [
    ("qwen3_moe", {"num_experts": 16, "norm_topk_prob": False}),
    ("qwen3_moe", {"num_experts": 16, "norm_topk_prob": True}),
    ("qwen3_5_moe_text", {"num_experts": 16}),
    ("olmoe", {"num_experts": 16}),
    *((family, {"num_local_experts": 16}) for family in ("mixtral", "gpt_oss", "granitemoe")),
    ("deepseek_v3", GROUPS),
    ("glm4_moe", GROUPS | {"n_group": 1, "topk_group": 1, "norm_topk_prob": False}),
]


@pytest.mark.parametrize(("family", "changes"), ROUTERS)
@torch.no_grad()
def test_a_router_chooses_and_weights_as_transformers_does(family, changes, hopper, monkeypatch):
    """Both get the same input, and transformers' router is in fp32, so that no near tie can part them."""
    model, plain = pair(hopper, family=family, num_hidden_layers=2, **changes)
    seen = []
    monkeypatch.setattr(mixture.Mixture, "_logits", spy(mixture.Mixture._logits, seen))
    monkeypatch.setattr(mixture.Mixture, "_route", spy(mixture.Mixture._route, seen))
    logits(model)
    ((_, x, _, _), _), (_, (ids, weights)) = seen[-2:]

    layer = plain.model.layers[1]
    router = next(each for each in layer.modules() if type(each).__name__.endswith("Router")).float()
    outputs = router(layer.post_attention_layernorm(x).flatten(0, 1).float())
    their_ids, their_weights = (
        next(each for each in outputs if each.shape[-1] == 4 and each.is_floating_point() is kind)
        for kind in (False, True)
    )
    found = torch.zeros(len(their_ids), 16, device=hopper).scatter(1, ids.flatten(0, 1).long(), weights.flatten(0, 1))
    expected = torch.zeros_like(found).scatter(1, their_ids, their_weights) * getattr(layer, "residual_multiplier", 1)
    # The normed input may be rounded at another step, which can change one token's last choice.
    assert ((found - expected).norm(dim=1) / expected.norm(dim=1)).sort().values[-2] < 0.02


def spy(function, seen):
    def call(*arguments):
        seen.append((arguments, function(*arguments)))
        return seen[-1][1]

    return call


@pytest.mark.filterwarnings("ignore:hotgemm. quantize=.ternary")
@pytest.mark.parametrize("quantize", FORMATS)
def test_routed_and_shared_experts_in_each_format(quantize, hopper):
    sizes = {"hidden_size": 128, "head_dim": 64, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
    model, plain = pair(hopper, quantize, "qwen2_moe", **sizes)
    assert model.model.layers[0].mlp.experts.down_proj.format == quantize
    with chain() as (words, _):
        found = logits(model)
    assert " ".join(words) == "n r n route Enr n route Enr n"
    assert error(found, logits(plain).double()) < (ROUNDING if FORMATS[quantize].x is None else 0.2)


def test_sixteen_bit_experts_stay_where_and_as_they_are(hopper):
    original = tiny(hopper, "gpt_oss")
    model = copy.deepcopy(original)
    stacks = {name: (each, each.data_ptr()) for name, each in model.named_parameters() if "experts" in name}
    report = hotgemm.accelerate(model)
    assert model.config._experts_implementation == "hotgemm"
    assert report.bytes_after == report.bytes_before
    assert all(model.get_parameter(name) is each and each.data_ptr() == at for name, (each, at) in stacks.items())
    assert_same(model.state_dict(), original.state_dict())
    hotgemm.restore(model)
    assert model.config._experts_implementation == original.config._experts_implementation
    assert [type(each) for each in model.modules()] == [type(each) for each in original.modules()]
    assert [vars(each).keys() for each in model.modules()] == [vars(each).keys() for each in original.modules()]


@pytest.mark.parametrize(("quantize", "calls"), [(None, "n r n"), ("int4", FUSED)])
def test_another_implementation_can_be_chosen_for_sixteen_bits(quantize, calls, hopper):
    model, plain = pair(hopper, quantize)
    assert chain_of(model) == FUSED
    model.set_experts_implementation("eager")
    assert chain_of(model) == calls
    assert_close(model, plain)
    model.set_experts_implementation("hotgemm")
    assert chain_of(model) == FUSED


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
def test_off_hopper_transformers_runs_the_experts_as_before(implementation):
    original = tiny("cpu", "mixtral")
    original.set_experts_implementation(implementation)
    assert_same(logits(accelerated(original)), logits(original))


@dense_and_quantized
def test_an_unknown_activation_stays_transformers_own(quantize, hopper):
    original = tiny(hopper, "qwen3_moe", num_hidden_layers=1, hidden_act="mish")
    model = copy.deepcopy(original)
    assert "activation" in hotgemm.accelerate(model, quantize=quantize).left["model.layers.0"]
    assert chain_of(model) == "n r n route G G n"
    assert_close(model, dequantized(model, original))


@dense_and_quantized
def test_experts_of_a_family_that_is_not_fused(quantize, hopper):
    original = tiny(hopper, "minimax_m2", num_hidden_layers=1, num_local_experts=4, num_experts_per_tok=4)
    model = copy.deepcopy(original)
    report = hotgemm.accelerate(model, quantize=quantize)
    assert "does not know MiniMaxM2DecoderLayer" in report.left["model.layers.0"]
    assert "router" in report.left["model.layers.0.mlp.gate.weight"]
    assert chain_of(model) == "- - - - E -"
    assert_close(model, dequantized(model, original))


@dense_and_quantized
@pytest.mark.parametrize("part", ["mlp", "mlp.gate", "mlp.experts", "mlp.experts.act_fn"])
def test_a_later_hook_is_called(part, quantize, hopper):
    (model, plain), seen = pair(hopper, quantize), []
    assert chain_of(model) == FUSED
    with model.model.layers[0].get_submodule(part).register_forward_hook(lambda *_: seen.append(part)):
        assert_close(model, plain)
    assert seen == [part]
    assert chain_of(model) == FUSED


@torch.no_grad()
def test_router_logits_are_recorded_on_request(hopper):
    model, plain = pair(hopper)
    for _ in range(2):
        ours, theirs = (each(prompt(model), output_router_logits=True).router_logits for each in (model, plain))
        assert error(ours[0], theirs[0].double()) < ROUNDING
        assert chain_of(model) == FUSED


@dense_and_quantized
def test_gradients_pass_through_experts(quantize, hopper):
    model, plain = pair(hopper, quantize)
    for each in (model, plain):
        each(prompt(model), labels=prompt(model)).loss.backward()
    for name, parameter in model.named_parameters():
        assert error(parameter.grad, plain.get_parameter(name).grad.double()) < 0.1, name


@pytest.mark.parametrize("weight", ["mlp.gate.weight", "mlp.experts.down_proj"])
def test_a_weight_is_not_read_early_just_after_a_write(weight, hopper):
    model, plain = pair(hopper)
    logits(model)
    for each in (model, plain):
        with torch.no_grad():
            each.model.layers[0].get_parameter(weight).neg_()
    for expected in ({False, True}, {True}):  # lm_head was not written
        with chain() as (_, promises):
            assert_close(model, plain)
        assert promises == expected


def through_pickle(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@dense_and_quantized
@pytest.mark.parametrize("change", [copy.deepcopy, through_pickle, lambda model: model.float().bfloat16()])
def test_a_copied_or_converted_model_is_fused_again(change, quantize, hopper):
    model, _ = pair(hopper, quantize, "qwen2_moe")
    model.bfloat16()
    before, calls = logits(model), chain_of(model)
    model = change(model)
    assert chain_of(model) == calls
    assert_same(logits(model), before)


@dense_and_quantized
def test_savers_keep_the_experts(quantize, hopper, tmp_path):
    (model, _), (other, _) = pair(hopper, quantize, "gpt_oss"), pair(hopper, quantize, "gpt_oss")
    safetensors.torch.save_model(model, tmp_path / "model")
    safetensors.torch.load_model(other, tmp_path / "model")
    assert_same(logits(other), logits(model))


def test_quantized_experts_are_counted_and_refuse_a_dense_state(device):
    original = tiny(device, "mixtral", hidden_size=128, intermediate_size=128)
    model = copy.deepcopy(original)
    report = hotgemm.accelerate(model, quantize="int4")
    assert report.bytes_after == model.get_memory_footprint() - sum(
        each.nbytes for each in model.model.rotary_emb.buffers()
    )
    assert report.bytes_after < 0.4 * report.bytes_before
    with pytest.raises(RuntimeError, match=r"experts\.gate_up_proj is quantized"):
        model.load_state_dict(original.state_dict())
    with pytest.raises(ValueError, match=r"down_proj must be a QuantizedWeight of shape \[4, 128, 128\]"):
        model.model.layers[0].mlp.experts.down_proj = nn.Parameter(torch.ones(4, 128, 128))


@pytest.mark.parametrize("order", ["before", "after"])
def test_lora_on_the_stacks_keeps_its_effect(order, hopper):
    peft = pytest.importorskip("peft")
    model, plain = (tiny(hopper, "qwen3_moe", num_hidden_layers=1) for _ in range(2))
    plain.load_state_dict(model.state_dict())
    if order == "after":
        hotgemm.accelerate(model)
    for each in (model, plain):
        torch.manual_seed(1)
        config = peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"], init_lora_weights=False)
        peft.inject_adapter_in_model(config, each)
    if order == "before":
        assert "adapter" in hotgemm.accelerate(model).left["model.layers.0.mlp.experts.base_layer"]
    assert_close(model, plain)


@pytest.mark.parametrize(("family", "quantize"), [("gpt_oss", None), ("gpt_oss", "int4"), ("qwen2_moe", "int4")])
def test_compiled_in_one_graph_with_the_same_calls(family, quantize, hopper):
    torch.compiler.reset()
    (model, _), graphs = pair(hopper, quantize, family), Graphs()
    with torch.no_grad():
        found = torch.compile(model, fullgraph=True, backend=graphs)(prompt(model), use_cache=False).logits
    assert graphs.products() == [len(chain_of(model).split())]
    assert error(found.cpu(), logits(model).double()) < 0.01


# Checkpoints


@pytest.mark.parametrize("family", MIXTURES)
def test_quantized_experts_round_trip_to_the_bit(family, tmp_path):
    model = tiny("cpu", family)
    hotgemm.accelerate(model, quantize="int4")
    assert any(key.endswith("experts.gate_up_proj_codes") for key in model.state_dict())
    assert_round_trips(model, tmp_path)


def test_a_layer_of_experts_that_was_skipped_round_trips_too(tmp_path):
    model = tiny("cpu", "gpt_oss")
    hotgemm.accelerate(model, quantize="int8", skip=["0.mlp.experts"])
    assert_round_trips(model, tmp_path)


@pytest.mark.parametrize(
    ("family", "exporter", "tolerance"), [("mixtral", gptq, 0.04), ("qwen3_moe", awq, 0.04), ("glm4_moe", fp8, 0.2)]
)
def test_another_writers_experts(family, exporter, tolerance, hopper, tmp_path):
    expected = export(tiny("cpu", family), tmp_path, exporter, layers="experts|self_attn")
    model, loading = hotgemm.from_pretrained(tmp_path, device_map=hopper, output_loading_info=True)
    assert not loading["unexpected_keys"]
    assert isinstance(model.model.layers[1].mlp.experts.gate_up_proj, hotgemm.QuantizedWeight)
    assert chain_of(model).endswith("n route Enr n")
    assert error(logits(model), logits(expected).double()) < tolerance


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "deepseek_v3"])
def test_a_quantized_router_is_dequantized(family, hopper, tmp_path):
    expected = export(tiny("cpu", family), tmp_path, w4a16, layers=r"\.(gate|router)\.|o_proj")
    with pytest.warns(UserWarning, match="Router was dequantized"):
        model, loading = hotgemm.from_pretrained(tmp_path, device_map=hopper, output_loading_info=True)
    assert not loading["unexpected_keys"]
    ours, theirs = (each.model.layers[1].mlp.state_dict() for each in (model, expected))
    torch.testing.assert_close(ours, theirs, rtol=2**-8, atol=0, check_device=False)
    assert chain_of(model).endswith("n route Enr n")


def test_experts_of_another_shape_are_refused(tmp_path):
    export(tiny("cpu", "qwen3_moe"), tmp_path, gptq, layers="experts")
    edit_config(tmp_path, lambda config: config.update(moe_intermediate_size=64))
    with pytest.raises(ValueError, match=r"experts .* must have shape \[4, 128, 64\]"):
        hotgemm.from_pretrained(tmp_path)


def test_gpt_oss_as_it_is_published(hopper, tmp_path):
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
    plain = tiny("cpu", "gpt_oss")
    tensors = dict(plain.state_dict())
    for key in [key for key in tensors if key.endswith(("gate_up_proj", "down_proj"))]:
        count, k, n = tensors[key].shape
        codes, scales = torch.randint(16, (count, n, k // 32, 32)), torch.randint(121, 124, (count, n, k // 32))
        tensors.pop(key).copy_((values[codes] * 2.0 ** (scales[..., None] - 127)).flatten(2).mT)
        tensors |= {f"{key}_blocks": (codes[..., ::2] | codes[..., 1::2] << 4).byte(), f"{key}_scales": scales.byte()}
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    config = plain.config.to_dict() | {"quantization_config": {"quant_method": "mxfp4"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = hotgemm.from_pretrained(tmp_path, device_map=hopper)
    assert isinstance(model, transformers.GptOssForCausalLM)
    assert chain_of(model) == "n r n route Enr " * 2 + "n"
    assert_close(model, plain)
