"""Each row of the table of families gives transformers' own logits, with the products that it promises."""

import copy

import pytest
import torch
from support import error
from tiny_models import (
    Products,
    accelerated,
    chain,
    chain_of,
    dequantized,
    exact_logits,
    logits,
    prompt,
    tiny,
    transformers,
)

import hotgemm
from hotgemm._models.families import FAMILIES

# A layer's calls, in the words of `chain`.
WHOLE, BEFORE_A_NORM, BETWEEN_NORMS = "n r na r", "- - a -", "n - na -"
LINEAR_ATTENTION = "n n r"
DENSE = {
    **dict.fromkeys(["llama", "mistral", "ministral", "ministral3", "qwen2", "qwen3", "smollm3"], WHOLE),
    **dict.fromkeys(["ernie4_5", "gemma", "glm", "hunyuan_v1_dense", "phi3"], WHOLE),
    **dict.fromkeys(["gemma2", "gemma3_text", "glm4", "granite"], BETWEEN_NORMS),
    **dict.fromkeys(["exaone4", "olmo2", "olmo3"], BEFORE_A_NORM),
    "gemma4_text": f"{BETWEEN_NORMS} - -",
    "bitnet": "n nr na nr",
    "olmo": "- r a r",
}
LAYERS = {family: [layer, layer] for family, layer in DENSE.items()} | {
    "qwen3_5_text": [f"{LINEAR_ATTENTION} na r", WHOLE],
    **{family: ["n r n route Enr"] * 2 for family in ("mixtral", "olmoe", "qwen3_moe")},
    "granitemoe": ["n - n route Enr"] * 2,
    "glm4_moe": [WHOLE, "n r na r n route Enr"],
    **{family: ["n - - r na r", "n - - r na r n route Enr"] for family in ("deepseek_v3", "glm4_moe_lite")},
    "qwen2_moe": ["n r n route Enr n route Enr"] * 2,
    **{
        family: [f"{attention} n route Enr n route Enr" for attention in (LINEAR_ATTENTION, "n r")]
        for family in ("qwen3_5_moe_text", "qwen3_next")
    },
    "gpt_oss": ["n r n route Enr"] * 2,
}

TEXT = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 96, "initializer_range": 0.1}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
QWEN = TEXT | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2, 3, 3]}}
GLM = QWEN | {"partial_rotary_factor": 1.0, "first_k_dense_replace": 0}
CLIP = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
CLIP |= {"image_size": 8, "patch_size": 4}
VIT = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "patch_size": 2, "out_hidden_size": 64}
NESTED = {
    "llava": (TEXT, CLIP),
    "gemma3": (TEXT, CLIP),
    "mistral3": (TEXT, CLIP),
    "qwen2_vl": (QWEN, {"depth": 1, "hidden_size": 64, "num_heads": 2, "patch_size": 2, "embed_dim": 32}),
    "qwen2_5_vl": (QWEN, VIT),
    "qwen3_vl": (QWEN, VIT),
    "qwen3_vl_moe": (QWEN | {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 32}, VIT),
    "glm4v": (QWEN, VIT),
    "glm4v_moe": (GLM | {"n_routed_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 32}, VIT),
    "qwen3_5": (TEXT | {"layer_types": ["full_attention"]}, VIT),
}


def test_every_row_is_tested():
    assert {name.removesuffix("_text") for name in [*LAYERS, *NESTED]} >= FAMILIES.keys()


@pytest.mark.parametrize("quantize", [None, "int4"])
@pytest.mark.parametrize("family", LAYERS)
def test_a_family_is_fused_and_keeps_its_logits(family, quantize, hopper):
    original = tiny(hopper, family)
    model = copy.deepcopy(original)
    report = hotgemm.accelerate(model, quantize=quantize)
    original = dequantized(model, original)
    with chain() as (words, promises):
        found = logits(model)

    layers = LAYERS[family]
    if family == "gemma4_text":  # it projects an input for each layer
        layers = ["-", *layers]
    assert " ".join(words) == " ".join([*layers, "-" if family == "olmo" else "n"])
    assert promises == {True}
    assert "fused" in report.changed["model.layers.1"]
    assert ("route" in words) == any(name.endswith(".experts") for name in report.changed)
    assert report.share > 0.8
    exact = exact_logits(original)
    assert error(found, exact) < max(1.5 * error(logits(original), exact), 0.02)


@pytest.mark.parametrize("family", NESTED)
def test_a_language_model_is_fused_wherever_it_is_nested(family, hopper):
    text, vision = copy.deepcopy(NESTED[family])
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision)
    original = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).to(hopper).eval()
    model = copy.deepcopy(original)
    assert "fused" in hotgemm.accelerate(model).changed["model.language_model.layers.0"]
    mixtures = {"qwen3_vl_moe": "n r n route Enr", "glm4v_moe": "n r na r n route Enr"}
    layer = BETWEEN_NORMS if family in ("gemma3", "glm4v") else mixtures.get(family, WHOLE)
    assert chain_of(model) == f"{layer} -"
    assert error(logits(model), logits(original).double()) < 0.03


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma3_text", "gemma4_text", "deepseek_v3", "phi3"])
@torch.no_grad()
def test_padding_and_the_cache_reach_the_attention(family, hopper):
    original = tiny(hopper, family)
    tokens = prompt(original)
    mask = torch.ones_like(tokens)
    mask[0, :2] = 0
    arguments = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    forced = {"prefix_allowed_tokens_fn": lambda *_: [7]}
    found, expected = (
        torch.stack(model.generate(tokens, attention_mask=mask, **arguments, **forced).logits)
        for model in (accelerated(original), original)
    )
    assert error(found, expected.double()) < 0.04


def test_dropout_stays_in_training(hopper):
    model = accelerated(tiny(hopper, "phi3", resid_pdrop=0.5))
    assert torch.equal(logits(model), logits(model))
    assert not torch.equal(logits(model.train()), logits(model))


@pytest.mark.parametrize("quantize", [None, "int4"])
@pytest.mark.parametrize("family", ["gpt2", "falcon"])
def test_other_linear_classes_are_taken(family, quantize, hopper):
    original = tiny(hopper, family)
    model = copy.deepcopy(original)
    report = hotgemm.accelerate(model, quantize=quantize)
    assert sum(outcome.endswith(quantize or "runs hotgemm") for outcome in report.changed.values()) >= 8
    assert report.left["transformer.h.0"].startswith("not fused, as hotgemm does not know")
    with Products() as products:
        found = logits(model)
    assert len(products.calls) == 9
    assert error(found, exact_logits(dequantized(model, original))) < 0.03
    if quantize is None:
        assert torch.equal(logits(copy.deepcopy(model)), found)
        hotgemm.restore(model)
        assert [type(each) for each in model.modules()] == [type(each) for each in original.modules()]
