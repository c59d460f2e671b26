"""Small random models of transformers, and what a forward pass of one asks of hotgemm."""

import contextlib
import copy

import pytest
import torch
from support import error
from torch.utils._python_dispatch import TorchDispatchMode

import hotgemm
from hotgemm import _options
from hotgemm._models import experts, fusion, layers, mixture, sublayers

transformers = pytest.importorskip("transformers")

torch.backends.cuda.enable_cudnn_sdp(False)  # it would compile a kernel for each shape

WORDS = {hotgemm.linear: "", hotgemm.experts: "E", hotgemm.grouped_linear: "G", hotgemm.route: "route"}
LETTERS = {"n": "rms_norm", "a": "activation", "r": "residual"}
DEPTH = 2
FUSED_PRODUCTS = 4 * DEPTH + 1
SEPARATE_PRODUCTS = 7 * DEPTH + 1

# A token's experts all have their turn, as a near tie among them would otherwise decide a comparison of logits.
_EXPERTS = {"num_experts_per_tok": 4, "moe_intermediate_size": 32}
_SHARED = _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 32}
_SIGMOID = _EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
_HYBRID |= {"linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
_LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
_LOCAL = {"num_experts_per_tok": 4, "num_local_experts": 4, "intermediate_size": 32}
_MULTIPLIERS = {"residual_multiplier": 0.4, "embedding_multiplier": 3.0, "logits_scaling": 2.0}
MIXTURES = {
    "deepseek_v3": _SIGMOID | _LATENT | {"num_key_value_heads": 4, "head_dim": 8},
    "glm4_moe": _SIGMOID,
    "gpt_oss": _LOCAL | {"attn_implementation": "eager"},
    "granitemoe": _LOCAL | _MULTIPLIERS,
    "mixtral": _LOCAL,
    "olmoe": {"num_experts_per_tok": 4, "num_experts": 4, "intermediate_size": 32},
    "qwen2_moe": _SHARED,
    "qwen3_5_moe_text": _SHARED | _HYBRID,
    "qwen3_moe": _EXPERTS | {"num_experts": 4},
    "qwen3_next": _SHARED | _HYBRID,
}
_PECULIAR = MIXTURES | {"granite": _MULTIPLIERS, "qwen3_5_text": _HYBRID, "olmo": {"clip_qkv": 0.5}}
_PECULIAR["gemma2"] = {"attn_implementation": "eager"}
_PECULIAR["glm4_moe_lite"] = MIXTURES["deepseek_v3"]
_PECULIAR["gemma4_text"] = {"vocab_size_per_layer_input": 96, "hidden_size_per_layer_input": 8, "global_head_dim": 16}


def settings(family="llama", **changes):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": DEPTH, "vocab_size": 96}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    tokens = {"bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
    if family == "falcon":
        del heads["head_dim"]
    usual = {"model_type": family, "initializer_range": 0.1, **sizes, **heads, **tokens}
    return usual | copy.deepcopy(_PECULIAR.get(family, {})) | changes


def tiny(device, family="llama", dtype=torch.bfloat16, **changes):
    """Its gains, biases and routers are random too, so that a mix-up of them shows."""
    values = settings(family, **changes)
    attention = values.pop("attn_implementation", "sdpa")
    config = transformers.AutoConfig.for_model(**values)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=attention)
    for module in model.modules():
        if hasattr(module, "e_score_correction_bias"):  # as `from_pretrained` leaves it
            module.e_score_correction_bias = module.e_score_correction_bias.float()
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.dim() == 1 or name.endswith("bias"):
                tensor.add_(torch.rand_like(tensor) - 0.5)
            elif name.endswith((".gate.weight", ".router.weight")):
                tensor.normal_(std=0.1)
    return model.to(device).eval()


def accelerated(original, **arguments):
    model = copy.deepcopy(original)
    hotgemm.accelerate(model, **arguments)
    return model


def dequantized(model, original):
    """A model of transformers' own layers with the weights that `model` holds."""
    twin = copy.deepcopy(original)
    for name, layer in model.named_modules():
        plain = twin.get_submodule(name)
        if isinstance(getattr(layer, "weight", None), hotgemm.QuantizedWeight):
            matrix = layer.weight.dequantize()
            plain.weight.data = matrix.T.contiguous() if type(plain).__name__ == "Conv1D" else matrix
        for key in ("gate_up_proj", "up_proj", "down_proj"):
            if isinstance(stack := getattr(layer, key, None), hotgemm.QuantizedWeight):
                matrices = stack.dequantize()
                if key == "gate_up_proj" and not plain.is_concatenated:
                    matrices = torch.stack(matrices.chunk(2, dim=1), dim=2).flatten(1, 2)
                getattr(plain, key).data = matrices.mT.contiguous() if plain.is_transposed else matrices
    return twin


def prompt(model, batch=2, length=5):
    return (torch.arange(2, 2 + batch * length) * 7 % 90 + 2).view(batch, length).to(model.device)


@torch.no_grad()
def logits(model, tokens=None, **arguments):
    return model(prompt(model) if tokens is None else tokens.to(model.device), **arguments).logits.cpu()


def exact_logits(model, tokens=None):
    """Of a model that was never accelerated."""
    exact = copy.deepcopy(model).to("cpu", torch.float64)
    exact.config._experts_implementation = "eager"  # the others have no fp64
    return logits(exact, tokens)


def assert_within_rounding(model, original, tokens=None):
    exact = exact_logits(original, tokens)
    assert error(logits(model, tokens), exact) < 1.5 * error(logits(original, tokens), exact)


class Products(TorchDispatchMode):
    """Records the arguments of each of hotgemm's products, and the name of every operator."""

    def __init__(self):
        super().__init__()
        self.calls, self.names = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.append(operator.name())
        if operator.name() in ("hotgemm::linear", "hotgemm::quantized_linear"):
            self.calls.append({each.name: value for each, value in zip(operator._schema.arguments, args, strict=False)})
        return operator(*args, **(kwargs or {}))

    def promises(self):
        return {bool(call["flags"] & _options.CONSTANT_WEIGHT) for call in self.calls}


@contextlib.contextmanager
def chain():
    """Yields a list that gains a word for each call of hotgemm, and a set of the calls' `constant_weight`.

    A word is E for `experts`, G for `grouped_linear` or nothing for `linear`, and then n, a and r for a norm, an
    activation and a residual. A bare `linear` is "-".
    """
    words, promises = [], set()

    def recording(function):
        def call(*arguments, **keywords):
            letters = {"n": "rms_norm", "r": "residual"} if function is hotgemm.experts else LETTERS
            word = "".join(letter for letter, name in letters.items() if keywords.get(name) is not None)
            words.append(WORDS[function] + word or "-")
            promises.update([keywords["constant_weight"]] if function is not hotgemm.route else [])
            return function(*arguments, **keywords)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for module in (experts, fusion, layers, mixture, sublayers):
            for function in WORDS:
                if getattr(module, function.__name__, None) is function:
                    patch.setattr(module, function.__name__, recording(function))
        yield words, promises


def chain_of(model, **arguments):
    with chain() as (words, _):
        logits(model, **arguments)
    return " ".join(words)


def count_products(model, **arguments):
    with Products() as products:
        logits(model, **arguments)
    return len(products.calls)
