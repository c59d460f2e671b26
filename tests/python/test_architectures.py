"""A quantized model of any architecture is read back as it was saved, whatever transformers renames or ties."""

import json
import pickle
import re
from typing import get_args

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import assert_same, error
from test_pretrained import awq, edit_config, fp8, gptq
from tiny_models import transformers
from torch import nn

import hotgemm
from hotgemm._quantized.formats import Format
from hotgemm._quantized.weight import select_rows

LAYER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
TOKEN_IDS = {"vocab_size": 64, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
TEXT = LAYER | TOKEN_IDS | {"num_key_value_heads": 2, "initializer_range": 0.1}
HEADS = TEXT | {"head_dim": 16}
VISION = LAYER | {"image_size": 8, "patch_size": 4}
T5 = TOKEN_IDS | {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2}
BART = TOKEN_IDS | {"d_model": 32, "max_position_embeddings": 16}
for side in ("encoder", "decoder"):
    BART |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 32}
QWEN_TEXT = TEXT | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2, 3, 3]}}
QWEN_VISION = {"depth": 1, "hidden_size": 32, "num_heads": 2, "patch_size": 2}
EXPERTS = {"num_experts_per_tok": 1, "moe_intermediate_size": 32}

CAUSAL = {
    **dict.fromkeys(["llama", "mistral", "qwen2", "phi", "phi3", "olmo2", "granite", "cohere", "stablelm"], TEXT),
    **dict.fromkeys(["starcoder2", "gpt_neox", "gpt_bigcode", "bloom", "biogpt"], TEXT),
    **dict.fromkeys(["qwen3", "gemma", "gemma2", "gemma3_text", "glm4"], HEADS),
    "opt": TEXT | {"ffn_dim": 64, "word_embed_proj_dim": 32},
    "mixtral": TEXT | EXPERTS | {"num_local_experts": 2},
    "qwen3_moe": HEADS | EXPERTS | {"num_experts": 2},
    "qwen3_5_text": HEADS | {"layer_types": ["full_attention"]},
}
MULTIMODAL = {
    "llava": {"text_config": TEXT, "vision_config": VISION},
    "llava_next": {"text_config": TEXT, "vision_config": VISION},
    "gemma3": {"text_config": HEADS, "vision_config": VISION, "mm_tokens_per_image": 4},
    "qwen2_vl": {"text_config": QWEN_TEXT, "vision_config": QWEN_VISION | {"embed_dim": 32}},
    "qwen2_5_vl": {
        "text_config": QWEN_TEXT,
        "vision_config": QWEN_VISION | {"intermediate_size": 32, "out_hidden_size": 32},
    },
}
ARCHITECTURES = {
    family: (auto, settings)
    for auto, families in [
        (transformers.AutoModelForCausalLM, CAUSAL),
        (transformers.AutoModelForImageTextToText, MULTIMODAL),
        (transformers.AutoModelForSeq2SeqLM, {"t5": T5, "mt5": T5, "bart": BART}),
        (transformers.AutoModelForMaskedLM, dict.fromkeys(["bert", "roberta", "modernbert"], LAYER | TOKEN_IDS)),
        (transformers.AutoModelForMaskedLM, {"nomic_bert": LAYER | TOKEN_IDS}),  # its files join q, k and v
    ]
    for family, settings in families.items()
}


def build(family, **changes):
    auto, settings = ARCHITECTURES.get(family, ARCHITECTURES["llama"])
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(settings)) | changes)
    return auto.from_config(config, dtype=torch.bfloat16).eval()


@torch.no_grad()
def logits(model):
    tokens = torch.tensor([[5, 9, 33, 17]])
    return model(input_ids=tokens, **{"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}).logits


def export(model, folder, exporter, layers=r"(layers|\.h)\.", extras=None):
    """Saves it under transformers' names on disk, with the matching layers quantized. Returns the model they mean."""
    model.save_pretrained(folder / "dense")
    dense = {key: each.clone() for key, each in load_file(folder / "dense" / "model.safetensors").items()}
    tensors = dict(dense)
    is_transposed = model.config.model_type == "gpt2"
    for key, weight in dense.items():
        if re.search(layers, key) and weight.dim() == 2 and "vis" not in key:
            settings, parts, matrix = exporter(*(weight.T if is_transposed else weight).shape)
            weight.copy_(matrix.T if is_transposed else matrix)
            del tensors[key]
            tensors = {key.removesuffix("weight") + part: each.contiguous() for part, each in parts.items()} | tensors
    (folder / "dense" / "model.safetensors").unlink()
    save_file(dense, folder / "dense" / "model.safetensors")
    save_file(tensors | (extras or {}), folder / "model.safetensors")
    (folder / "config.json").write_text((folder / "dense" / "config.json").read_text())
    edit_config(folder, lambda config: config.update(quantization_config=settings))
    return type(model).from_pretrained(folder / "dense")


def assert_opens_as(folder, expected, **arguments):
    model, loading = hotgemm.from_pretrained(folder, output_loading_info=True, **arguments)
    assert not loading["unexpected_keys"]
    assert error(logits(model), logits(expected).double()) < 0.03
    return model


def assert_round_trips(model, folder):
    model.save_pretrained(folder)
    again, loading = hotgemm.from_pretrained(folder, output_loading_info=True)
    assert not loading["unexpected_keys"]
    assert any(key.endswith("weight_codes") for key in again.state_dict())
    assert_same(again.state_dict(), model.state_dict())
    assert_same(logits(again), logits(model))


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_a_round_trip(family, tmp_path):
    model = build(family)
    hotgemm.accelerate(model, quantize="int4")
    assert_round_trips(model, tmp_path)


@pytest.mark.parametrize("family", ["llava", "gemma3", "qwen2_5_vl", "gpt_neox", "falcon", "gpt2", "nomic_bert"])
def test_another_writers_checkpoint(family, tmp_path):
    model = assert_opens_as(tmp_path, export(build(family), tmp_path, gptq))
    assert_round_trips(model, tmp_path / "again")


def test_layers_that_were_joined_with_their_headers(tmp_path):
    model = build("nomic_bert")
    hotgemm.accelerate(model, quantize="int4")
    del model._weight_conversions  # as version 0.1 left it
    model.save_pretrained(tmp_path)
    assert any("Wqkv.weight_codes" in key for key in load_file(tmp_path / "model.safetensors"))
    assert_same(hotgemm.from_pretrained(tmp_path).state_dict(), model.state_dict())


@pytest.mark.parametrize("name", get_args(Format))
def test_rows_are_selected_exactly(name):
    weight, rows = hotgemm.quantize(torch.randn(300, 64), name), torch.arange(128, 300)
    assert_same(select_rows(weight, rows).dequantize(), weight.dequantize()[rows])


def test_rows_that_share_a_scale_are_not_parted():
    with pytest.raises(ValueError, match="whole blocks of 128 rows"):
        select_rows(hotgemm.quantize(torch.randn(256, 64), "fp8_block"), torch.arange(64, 192))


def test_renamed_tensors_take_the_dtype_that_is_asked_for(tmp_path):
    model = assert_opens_as(tmp_path, export(build("llava"), tmp_path, awq), dtype=torch.float16)
    assert {each.dtype for each in model.parameters() if each.is_floating_point()} == {torch.float16}


def test_a_part_of_a_nested_config_can_be_changed(tmp_path):
    build("llava").save_pretrained(tmp_path)
    text = hotgemm.from_pretrained(tmp_path, text_config={"rms_norm_eps": 0.5}).config.text_config
    assert (text.rms_norm_eps, text.hidden_size) == (0.5, TEXT["hidden_size"])


def test_settings_may_use_the_models_names(tmp_path):
    expected = export(build("llava"), tmp_path, gptq)
    dynamic = {r"model\.language_model\.": {"group_size": 32}}
    edit_config(tmp_path, lambda config: config["quantization_config"].update(group_size=128, dynamic=dynamic))
    assert_opens_as(tmp_path, expected)


def test_the_callers_key_mapping_is_followed(tmp_path):
    expected = export(build("llama"), tmp_path, gptq)
    tensors = {
        key.replace("mlp", "ffn"): each.clone() for key, each in load_file(tmp_path / "model.safetensors").items()
    }
    save_file(tensors, tmp_path / "model.safetensors")
    assert_opens_as(tmp_path, expected, key_mapping={"ffn": "mlp"})


def test_a_quantized_head_is_not_tied(tmp_path):
    expected = export(build("llama"), tmp_path, gptq, layers="layers|lm_head")
    edit_config(tmp_path, lambda config: config.update(tie_word_embeddings=True))
    model = assert_opens_as(tmp_path, expected)
    model.tie_weights()
    assert_round_trips(model, tmp_path / "again")


@pytest.mark.parametrize(
    ("family", "layer"),
    [("qwen3_5_text", "mtp.layers.0.mlp.up_proj"), ("llama", "model.mtp_layers.0.fc"), ("llama", "model.layers.1.fc")],
)
def test_a_draft_head_is_passed_over(family, layer, tmp_path):
    extras = {f"{layer}.{part}": each for part, each in fp8(32, 32)[1].items()}
    expected = export(build(family), tmp_path, fp8, extras=extras)
    edit_config(tmp_path, lambda config: config.update(num_nextn_predict_layers=int("layers.1" in layer)))
    assert_opens_as(tmp_path, expected)


def test_scales_of_a_kv_cache_are_passed_over(tmp_path):
    names = ["kv_scale", "k_scale", "attn.v_scale", "k_proj.output_scale", "v_proj.v_scale", "prob_output_scale"]
    extras = {f"model.layers.0.self_attn.{name}": torch.tensor(0.1) for name in names}
    assert_opens_as(tmp_path, export(build("llama"), tmp_path, fp8, extras=extras))


@pytest.mark.parametrize(
    ("family", "act", "width"),
    [("starcoder2", "model.layers.0.mlp.act", 64), ("bloom", "transformer.h.0.mlp.gelu_impl", 128)],
)
def test_awq_divides_an_activation_by_its_scales(family, act, width, tmp_path):
    scales = torch.randint(-2, 3, [width]).float().exp2().half()
    expected = export(build(family), tmp_path, awq, extras={f"{act}.scales": scales})
    expected.get_submodule(act).register_forward_hook(lambda _, __, y: y / scales.bfloat16())
    assert_round_trips(assert_opens_as(tmp_path, expected), tmp_path / "again")
    with pytest.warns(UserWarning, match=f"divide .* {act}.scales"):
        assert_same(hotgemm.load_checkpoint(tmp_path)[f"{act}.scales"], scales)


@pytest.mark.parametrize(("scales", "cause"), [(torch.ones(1), "have shape"), (torch.zeros(64), "hold finite")])
def test_wrong_scales_of_an_activation_are_refused(scales, cause, tmp_path):
    export(build("starcoder2"), tmp_path, awq, extras={"model.layers.0.mlp.act.scales": scales})
    with pytest.raises(ValueError, match=f"act.scales must {cause}"):
        hotgemm.from_pretrained(tmp_path)


def test_a_subclass_that_computes_something_else_gets_its_matrix(tmp_path, monkeypatch):
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    expected = export(build("llama"), tmp_path, fp8)
    expected.model.layers[0].mlp.up_proj.__class__ = Doubling
    mlp = transformers.models.llama.modeling_llama.LlamaMLP
    make = mlp.__init__

    def with_doubling(self, config):
        make(self, config)
        self.up_proj.__class__ = Doubling

    monkeypatch.setattr(mlp, "__init__", with_doubling)
    with pytest.warns(UserWarning, match="Each Doubling was dequantized"):
        assert_round_trips(assert_opens_as(tmp_path, expected), tmp_path / "again")


@pytest.mark.parametrize("while_loading", [True, False])
def test_a_layer_that_would_overflow_fp16_stays_in_fp32(while_loading, tmp_path):
    original = build("t5")
    original.encoder.block[0].layer[1].DenseReluDense.wo.weight.data *= 1e6
    original.save_pretrained(tmp_path)
    model = hotgemm.from_pretrained(tmp_path, dtype=torch.float16, quantize="int8" if while_loading else None)
    report = hotgemm.accelerate(model, quantize="int8")
    assert error(logits(model), logits(original).double()) < 0.03
    assert "keeps it in fp32" in report.left["encoder.block.0.layer.1.DenseReluDense.wo"]


@pytest.mark.parametrize("is_reloaded", [False, True])
def test_a_conv1d_that_became_dense_again_is_saved_as_a_conv1d(is_reloaded, tmp_path):
    model = build("gpt2")
    hotgemm.accelerate(model, quantize="int4")
    if is_reloaded:
        model.save_pretrained(tmp_path / "quantized")
        model = hotgemm.from_pretrained(tmp_path / "quantized")
    attention = model.transformer.h[0].attn
    for layer in (attention.c_attn, attention.c_proj):  # the second is square, so no shape would give it away
        layer.weight.data += 0.01  # as peft merges an adapter
    expected = logits(model)
    hotgemm.restore(model := pickle.loads(pickle.dumps(model)))
    model.load_state_dict(model.state_dict())
    assert_same(logits(model), expected)
    model.save_pretrained(tmp_path)
    assert error(logits(hotgemm.from_pretrained(tmp_path)), expected.double()) < 0.01
