import copy
import json

import pytest
import torch
from checkpoints import AWQ_ROWS, packed, scheme
from safetensors.torch import load_file, save_file
from support import assert_same, error
from tiny_models import (
    FUSED_PRODUCTS,
    SEPARATE_PRODUCTS,
    Products,
    assert_within_rounding,
    count_products,
    exact_logits,
    logits,
    tiny,
    transformers,
)
from torch import nn

import hotgemm

huggingface_hub = pytest.importorskip("huggingface_hub")
pytest.importorskip("accelerate", reason="transformers needs accelerate for a device_map")

GROUP = 32
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# The real model magnifies any rounding at its first token, and at tokens that make no sense. On a short or random
# prompt, those few decide the whole error.
PROSE = (
    "A language model writes one word at a time. For each word it reads all of its weights from memory, and so the "
    "speed of that memory matters more than the speed of the processor. When many people ask questions at once, their "
    "words can share each reading of the weights. The machine then spends most of its time on arithmetic, and a "
    "faster memory no longer helps very much. A good program has to serve both cases well."
)


def four_bits(n, k, groups=None):
    codes, scales = torch.randint(16, (n, k)), (torch.rand(n, k // GROUP) / 64 + 1 / 64).half()
    groups = torch.arange(k) // GROUP if groups is None else groups
    return codes, scales, (codes - 8) * scales[:, groups].float()


def gptq(n, k, groups=None):
    codes, scales, matrix = four_bits(n, k, groups)
    parts = {"qweight": packed(codes).T, "qzeros": packed(torch.full((k // GROUP, n), 7)), "scales": scales.T}
    parts |= {"bias": torch.zeros(n).half()} | ({} if groups is None else {"g_idx": groups.int()})
    return {"quant_method": "gptq", "bits": 4, "group_size": GROUP}, parts, matrix


def awq(n, k):
    codes, scales, matrix = four_bits(n, k)
    qweight = packed(codes.T.unflatten(1, (-1, 8))[..., AWQ_ROWS].flatten(1))
    parts = {"qweight": qweight, "qzeros": packed(torch.full((k // GROUP, n), 8)), "scales": scales.T}
    return {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm"}, parts, matrix


def w4a16(n, k):
    codes, scales, matrix = four_bits(n, k)
    parts = {"weight_packed": packed(codes), "weight_scale": scales, "weight_shape": torch.tensor([n, k])}
    return scheme("pack-quantized", num_bits=4, strategy="group", group_size=GROUP), parts, matrix


def fp8(n, k):
    codes, scale = torch.randn(n, k).to(torch.float8_e4m3fn), torch.rand(()) / 20 + 0.05
    return {"quant_method": "fp8"}, {"weight": codes, "weight_scale": scale}, codes.float() * scale


def bitnet(n, k):
    codes = torch.randint(3, (n, k))
    octets = sum(quarter << 2 * place for place, quarter in enumerate(codes.chunk(4))).byte()
    return {"quant_method": "bitnet"}, {"weight": octets, "weight_scale": torch.tensor([8.0])}, (codes - 1) / 8


def save_quantized(folder, exporter, family="llama"):
    """Writes a checkpoint, and returns a model of transformers' own layers with the weights that it stands for."""
    model = tiny("cpu", family)
    tensors = dict(model.state_dict())
    for name, layer in model.model.named_modules(prefix="model"):
        if isinstance(layer, nn.Linear):
            settings, parts, matrix = exporter(*tensors.pop(f"{name}.weight").shape)
            tensors = {f"{name}.{part}": tensor.contiguous() for part, tensor in parts.items()} | tensors
            layer.weight.data = matrix.bfloat16()
    save_file(tensors, folder / "model.safetensors")
    config = model.config.to_dict() | {"architectures": [type(model).__name__], "quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))
    return model


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def test_a_folder_in_sixteen_bits(hopper, tmp_path):
    original = tiny(hopper, tie_word_embeddings=True)
    original.save_pretrained(tmp_path)
    model = hotgemm.from_pretrained(tmp_path, device_map=hopper)
    assert count_products(model) == FUSED_PRODUCTS
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_within_rounding(model, original)


def test_transformers_arguments_are_passed_on(tmp_path):
    tiny("cpu").save_pretrained(tmp_path / "inner")
    arguments = {"subfolder": "inner", "dtype": torch.float16, "attn_implementation": "eager", "use_cache": False}
    model, _ = hotgemm.from_pretrained(str(tmp_path), quantize="int8", output_loading_info=True, **arguments)
    assert (model.dtype, model.config._attn_implementation, model.config.use_cache) == (torch.float16, "eager", False)
    assert model.model.layers[0].mlp.down_proj.weight.format == "int8"


@pytest.mark.parametrize(
    ("exporter", "family", "tolerance"),
    [
        (gptq, "qwen2", 0.03),
        (awq, "llama", 0.03),
        (w4a16, "qwen3", 0.03),
        (fp8, "mistral", 0.2),
        (bitnet, "bitnet", 0.06),
    ],
)
def test_each_kind_of_checkpoint(exporter, family, tolerance, hopper, tmp_path):
    expected = exact_logits(save_quantized(tmp_path, exporter, family))
    model = hotgemm.from_pretrained(tmp_path, device_map=hopper)
    assert model.hf_quantizer.is_compileable
    assert count_products(model) == FUSED_PRODUCTS
    assert error(logits(model), expected) < tolerance
    assert_same(logits(copy.deepcopy(model)), logits(model))


def test_no_sixteen_bit_copy_is_ever_made(tmp_path):
    class Shapes(Products):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.is_floating_point() and not result.is_meta:
                self.calls.append(result.numel())
            return result

    save_quantized(tmp_path, gptq)
    with Shapes() as shapes:
        model = hotgemm.from_pretrained(tmp_path)
    assert 0 < max(shapes.calls) < 128 * 64  # the largest weights are the MLP's
    assert [name for name, each in model.named_parameters() if each.dim() > 1] == [
        "model.embed_tokens.weight",
        "lm_head.weight",
    ]


@pytest.mark.parametrize(("is_shared", "products"), [(True, FUSED_PRODUCTS), (False, SEPARATE_PRODUCTS)])
def test_only_projections_with_the_same_g_idx_merge(is_shared, products, hopper, tmp_path):
    def exporter(n, k):
        return gptq(n, k, torch.randperm(k, generator=torch.Generator().manual_seed(k) if is_shared else None) // GROUP)

    expected = exact_logits(save_quantized(tmp_path, exporter))
    model = hotgemm.from_pretrained(tmp_path, device_map=hopper)
    assert count_products(model) == products
    assert error(logits(model), expected) < 0.03
    assert is_shared or "g_idx" in hotgemm.accelerate(model).left["model.layers.0"]
    model.save_pretrained(tmp_path / "again")
    assert_same(logits(hotgemm.from_pretrained(tmp_path / "again", device_map=hopper)), logits(model))


def test_bitnet_layers_with_norms_of_their_own(hopper, tmp_path):
    def exporter(n, k):
        settings, parts, matrix = bitnet(n, k)
        gain = torch.full((k,), 0.5).bfloat16()
        return settings | {"use_rms_norm": True, "rms_norm_eps": 0.5}, parts | {"rms_norm.weight": gain}, matrix

    original = save_quantized(tmp_path, exporter)
    for layer in original.model.modules():
        if isinstance(layer, nn.Linear):
            layer.register_forward_pre_hook(lambda _, given: torch.rms_norm(given[0], given[0].shape[-1:], eps=0.5) / 2)
    model = hotgemm.from_pretrained(tmp_path, device_map=hopper)
    assert error(logits(model), exact_logits(original)) < 0.06
    model.save_pretrained(tmp_path / "again")
    assert_same(logits(hotgemm.from_pretrained(tmp_path / "again", device_map=hopper)), logits(model))


def test_settings_in_an_older_file(tmp_path):
    expected = exact_logits(save_quantized(tmp_path, gptq))
    edit_config(tmp_path, lambda config: config.pop("quantization_config"))
    (tmp_path / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": GROUP}))
    assert error(logits(hotgemm.from_pretrained(tmp_path)), expected) < 0.03


@pytest.mark.parametrize("quantize", ["int4", "ternary", "int8", "fp8", "fp8_block"])
def test_a_quantized_model_round_trips_to_the_bit(quantize, hopper, tmp_path):
    model = tiny(hopper, "qwen2", tie_word_embeddings=True)
    hotgemm.accelerate(model, quantize=quantize)
    model.save_pretrained(tmp_path, max_shard_size="30KB")
    again = hotgemm.from_pretrained(tmp_path, device_map=hopper)
    assert_same(again.state_dict(), model.state_dict())
    assert_same(logits(again), logits(model))


def test_a_saved_model_opened_without_hotgemm_raises(tmp_path):
    model = tiny("cpu")
    hotgemm.accelerate(model, quantize="int8")
    model.save_pretrained(tmp_path)
    edit_config(tmp_path, lambda config: config["quantization_config"].update(quant_method="one that is unknown"))
    with pytest.raises(RuntimeError, match="mismatch"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda config: config.update(intermediate_size=256), r"down_proj must have shape \[64, 256\]"),
        (lambda config: config.update(num_hidden_layers=1), r"layers\.1\..* is no nn\.Linear"),
        (lambda config: config.update(mlp_bias=True), r"down_proj\.bias is missing"),
        (lambda config: config["quantization_config"].update(quant_method="hqq"), "quant_method must be"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(damage, complaint, tmp_path):
    save_quantized(tmp_path, awq)
    edit_config(tmp_path, damage)
    with pytest.raises(ValueError, match=complaint):
        hotgemm.from_pretrained(tmp_path)


@pytest.fixture(params=["quantized", "in 16 bits"])
def folder(request, tmp_path):
    if request.param == "quantized":
        save_quantized(tmp_path, awq)
    else:
        tiny("cpu").save_pretrained(tmp_path)
    return tmp_path


def edit_tensors(folder, change):
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    save_file(change(tensors), folder / "model.safetensors")


def index_elsewhere(folder):
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "../b.safetensors"}}))


DAMAGE = {
    r"lacks model\.layers\.1\.mlp\.up_proj\.weight": lambda at: edit_tensors(
        at, lambda tensors: {name: each for name, each in tensors.items() if "1.mlp.up_proj" not in name}
    ),
    r"model\.norm\.weight must have shape \[64\]": lambda at: edit_tensors(
        at, lambda tensors: tensors | {"model.norm.weight": torch.ones(1)}
    ),
    r"model\.safetensors is damaged": lambda at: (at / "model.safetensors").write_bytes(b"cut short"),
    r"config\.json, line 1": lambda at: (at / "config.json").write_text("{"),
    r"config\.json.*hidden_size": lambda at: edit_config(at, lambda config: config.update(hidden_size="wide")),
    r"weight_map\.a must be": index_elsewhere,
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_nothing_is_made_up_for_a_damaged_folder(folder, cause):
    DAMAGE[cause](folder)
    with pytest.raises(ValueError, match=cause):
        hotgemm.from_pretrained(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_an_editor_saves_it(folder, encoding):
    expected = logits(hotgemm.from_pretrained(folder))
    (folder / "config.json").write_text((folder / "config.json").read_text(), encoding)
    assert_same(logits(hotgemm.from_pretrained(folder, use_cache=False)), expected)


def test_a_folder_without_a_config_is_explained(tmp_path):
    with pytest.raises(ValueError, match=r"has no config\.json$"):
        hotgemm.from_pretrained(tmp_path)
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match="open its base model"):
        hotgemm.from_pretrained(tmp_path)


def test_a_config_that_names_another_familys_class(tmp_path):
    (original := tiny("cpu", "mistral", sliding_window=2)).save_pretrained(tmp_path)
    edit_config(tmp_path, lambda config: config.update(architectures=["LlamaForCausalLM"]))
    assert_same(logits(hotgemm.from_pretrained(tmp_path)), logits(original))


def test_a_models_own_code_need_not_be_a_language_model(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    transformers.LlamaForSequenceClassification(tiny("cpu", tie_word_embeddings=True).config).save_pretrained(tmp_path)
    (tmp_path / "own.py").write_text(
        "import transformers\nclass Reward(transformers.LlamaForSequenceClassification): 0"
    )
    auto = transformers.AutoModelForSequenceClassification
    monkeypatch.setattr(auto._model_mapping, "_extra_content", {})  # where transformers will register the class
    edit_config(
        tmp_path, lambda config: config.update(architectures=["Reward"], auto_map={auto.__name__: "own.Reward"})
    )
    assert type(hotgemm.from_pretrained(tmp_path, trust_remote_code=True)).__name__ == "Reward"


def test_a_gguf_file_brings_its_own_config(tmp_path, monkeypatch):
    """Only transformers' two readers are stood in for, since writing such a file needs another package."""
    original = tiny("cpu")

    def config_of(name, gguf_file, **ignored):
        return {"tiny.gguf": original.config}[gguf_file]

    def model_of(name, gguf_file, **ignored):
        return {"tiny.gguf": original}[gguf_file], {"missing_keys": [], "mismatched_keys": []}

    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", config_of)
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", model_of)
    model = hotgemm.from_pretrained(tmp_path, gguf_file="tiny.gguf", quantize="int8")
    assert model.model.layers[0].mlp.up_proj.weight.format == "int8"


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "compressed-tensors", "format": "dense", "kv_cache_scheme": {"num_bits": 8, "type": "float"}},
        {"quant_method": "modelopt", "quant_algo": None, "kv_cache_quant_algo": "FP8"},
    ],
    ids=lambda settings: settings["quant_method"],
)
def test_a_checkpoint_that_quantizes_only_its_kv_cache(settings, tmp_path):
    (original := tiny("cpu")).save_pretrained(tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors | {"model.layers.0.self_attn.k_scale": torch.ones(1)})
    edit_config(tmp_path, lambda config: config.update(quantization_config=settings))
    assert_same(logits(hotgemm.from_pretrained(tmp_path)), logits(original))


@pytest.mark.parametrize(("family", "part"), [("llama", "model.layers.1"), ("gpt_oss", "model.layers.0.mlp")])
def test_a_model_of_which_only_a_part_was_given_to_accelerate(family, part, tmp_path):
    model = tiny("cpu", family)
    hotgemm.accelerate(model.get_submodule(part), quantize="int4")
    model.save_pretrained(tmp_path)
    assert_same(hotgemm.from_pretrained(tmp_path).state_dict(), model.state_dict())


def test_a_file_named_as_autogptq_names_it(tmp_path):
    expected = exact_logits(save_quantized(tmp_path, gptq))
    (tmp_path / "model.safetensors").rename(tmp_path / "gptq_model-4bit-32g.safetensors")
    hotgemm.from_pretrained(tmp_path).save_pretrained(tmp_path / "again")
    assert error(logits(hotgemm.from_pretrained(tmp_path / "again")), expected) < 0.03


def test_another_quantizers_config_is_refused(tmp_path):
    save_quantized(tmp_path, fp8)
    with pytest.raises(ValueError, match="omit quantization_config"):
        hotgemm.from_pretrained(tmp_path, quantization_config=transformers.FineGrainedFP8Config(dequantize=True))


def test_offloading_quantized_layers_is_refused(tmp_path):
    save_quantized(tmp_path, awq)
    with pytest.raises(ValueError, match="cannot be offloaded"):
        hotgemm.from_pretrained(tmp_path, device_map={"model": "disk", "lm_head": "cpu"}, offload_folder=tmp_path)


def test_a_real_model(hopper):
    try:
        huggingface_hub.snapshot_download(
            REAL_MODEL, allow_patterns=["*config.json", "tokenizer.json", "model.safetensors"]
        )
    except Exception as problem:  # each version of the client has its own errors for a missing network
        pytest.skip(f"{REAL_MODEL} cannot be had: {problem}")
    original = transformers.AutoModelForCausalLM.from_pretrained(REAL_MODEL, device_map=hopper)
    model = hotgemm.from_pretrained(REAL_MODEL, device_map=hopper)
    tokens = transformers.AutoTokenizer.from_pretrained(REAL_MODEL)(PROSE, return_tensors="pt").input_ids
    assert count_products(model) == 4 * model.config.num_hidden_layers + 1
    assert_within_rounding(model, original, tokens)
