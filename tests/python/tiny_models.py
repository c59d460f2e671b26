"""Small random models of transformers, and what a forward pass of one asks of hotgemm."""

import copy

import pytest
import torch
from support import error
from torch.utils._python_dispatch import TorchDispatchMode

import hotgemm
from hotgemm import _options

transformers = pytest.importorskip("transformers")

torch.backends.cuda.enable_cudnn_sdp(False)  # it would compile a kernel for each shape

FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "bitnet"]
DEPTH = 2
FUSED_PRODUCTS = 4 * DEPTH + 1
SEPARATE_PRODUCTS = 7 * DEPTH + 1


def settings(family="llama", **changes):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": DEPTH, "vocab_size": 96}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    tokens = {"bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
    return {"model_type": family, "initializer_range": 0.1, **sizes, **heads, **tokens, **changes}


def tiny(device, family="llama", dtype=torch.bfloat16, attn_implementation="sdpa", **changes):
    """Its gains and biases are random too, so that a mix-up of them shows."""
    config = transformers.AutoConfig.for_model(**settings(family, **changes))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=attn_implementation)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.add_(torch.rand_like(parameter) - 0.5)
    return model.to(device).eval()


def accelerated(original, **arguments):
    model = copy.deepcopy(original)
    hotgemm.accelerate(model, **arguments)
    return model


def dequantized(model, original):
    """A model of transformers' own layers with the weights that `model` holds."""
    twin = copy.deepcopy(original)
    for name, layer in model.named_modules():
        if isinstance(getattr(layer, "weight", None), hotgemm.QuantizedWeight):
            twin.get_submodule(name).weight.data = layer.weight.dequantize()
    return twin


def prompt(model, batch=2, length=5):
    return (torch.arange(2, 2 + batch * length) * 7 % 90 + 2).view(batch, length).to(model.device)


@torch.no_grad()
def logits(model, tokens=None, **arguments):
    return model(prompt(model) if tokens is None else tokens.to(model.device), **arguments).logits.cpu()


def exact_logits(model, tokens=None):
    """Of a model that was never accelerated."""
    return logits(copy.deepcopy(model).to("cpu", torch.float64), tokens)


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


def count_products(model, **arguments):
    with Products() as products:
        logits(model, **arguments)
    return len(products.calls)
