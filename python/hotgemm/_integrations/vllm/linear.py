"""The methods of linear layers and of `lm_head`."""

from __future__ import annotations

import copy
from typing import Any

from torch import Tensor
from vllm.distributed import get_tensor_model_parallel_world_size
from vllm.model_executor.layers import linear, vocab_parallel_embedding
from vllm.model_executor.layers.fused_moe.router import gate_linear

from ... import _activations
from ..._linear import Weight
from ..._ops import binding
from ..._quantized.weight import QuantizedWeight
from . import autotune, layouts, methods
from .layouts import Layout, NotTakenError, Shape

_UNQUANTIZED = (linear.UnquantizedLinearMethod, vocab_parallel_embedding.UnquantizedEmbeddingMethod)
# Their layers reach a quantized weight only through its method.
_PLAIN_MODULES = (linear.__name__, vocab_parallel_embedding.__name__, gate_linear.__name__)
# Latent attention takes the first apart after loading, and the second is merged with another layer.
_READ_BY_VLLM = ("kv_b_proj", "indexer")


class _Method(methods.Mixin):
    activation: _activations.Name | None = None  # for the epilogue; mlp.py moves it here from the model


class _Dense(_Method):
    def process_weights_after_loading(self, layer: Any) -> None:
        """The weight is read where it lies."""
        offer(layer)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if x.dtype is not layer.weight.dtype:
            theirs: Tensor = super().apply(layer, x, bias)
            return _activations.apply(self.activation, theirs) if self.activation else theirs
        return multiply(layer, x, self.flags, bias, self.activation)


class _Quantized(_Method):
    layout: Layout
    weight: QuantizedWeight

    def process_weights_after_loading(self, layer: Any) -> None:
        plain = self.layout.decode(shape_of(layer), *(getattr(layer, part).data for part in self.layout.parts))
        self.weight = methods.hold(layer, "hotgemm_weight", plain, getattr(self, "weight", None))
        methods.release(layer, {*self.layout.parts, *layouts.UNUSED_PARTS} & dict(layer.named_parameters()).keys())
        offer(layer)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return multiply(layer, x, self.flags, bias, self.activation)


def multiply(
    layer: Any, x: Tensor, flags: int, bias: Tensor | None, activation: _activations.Name | None = None
) -> Tensor:
    code, _ = _activations.encode(activation)
    theirs = autotune.their_result(layer, x=x, flags=flags, bias=bias, activation=code)
    return binding.linear(None, x, weight_of(layer), flags, (bias, None, 0.0, code)) if theirs is None else theirs


def offer(layer: Any) -> None:
    operator = binding.OPERATORS.quantized_linear if is_repacked(layer) else binding.OPERATORS.linear
    is_sharded = not isinstance(layer, linear.ReplicatedLinear) and layer.tp_size > 1
    is_replicated = not is_sharded and get_tensor_model_parallel_world_size() > 1
    autotune.offer(layer, autotune.Offer(operator.default, _as_arguments, is_replicated=is_replicated))


def _as_arguments(layer: Any) -> dict[str, Any]:
    if isinstance(weight := weight_of(layer), Tensor):
        return {"weight": weight}
    return dict(zip(("packed", "n", "k", "kind"), (weight._any_tensor(), *weight._for_operators), strict=True))


def is_taken(layer: Any) -> bool:
    return isinstance(layer.quant_method, _Method)


def is_unquantized(layer: Any) -> bool:
    return type(layer.quant_method) in _UNQUANTIZED or isinstance(layer.quant_method, _Dense)


def is_repacked(layer: Any) -> bool:
    return isinstance(layer.quant_method, _Quantized)


def weight_of(layer: Any) -> Weight:
    weight: Weight = layer.quant_method.weight if is_repacked(layer) else layer.weight
    return weight


def shape_of(layer: Any) -> Shape:
    if isinstance(layer, vocab_parallel_embedding.VocabParallelEmbedding):
        return Shape([layer.num_embeddings_per_partition], layer.embedding_dim)
    widths = getattr(layer, "output_partition_sizes", [layer.output_size])
    return Shape(widths, getattr(layer, "input_size_per_partition", layer.input_size))


def take(name: str, layer: Any, why_not_repacked: str | None) -> str:
    """Returns the weight's format."""
    method = copy.copy(layer.quant_method)  # a head may share its embedding's
    if is_unquantized(layer):
        methods.check_placement(layer.weight, layer.weight.dtype)
        if getattr(layer, "out_dtype", None) not in (None, layer.weight.dtype):
            raise NotTakenError("a router with an fp32 result")
        methods.mix_in(method, _Dense)
    else:
        if why_not_repacked:
            raise NotTakenError(why_not_repacked)
        method.layout = _layout(name, layer)
        methods.mix_in(method, _Quantized)
        layer.requires_unquantized_input = True
    method.flags = methods.flags()
    layer.quant_method = method
    return "dense" if isinstance(method, _Dense) else str(method.layout.name)


def _layout(name: str, layer: Any) -> Layout:
    layout = layouts.of(layer, [shape_of(layer)])
    methods.check_placement(getattr(layer, layout.parts[0]), layer.params_dtype)
    methods.check_parts(dict(layer.named_parameters()), layout.parts)
    has_own_code = type(layer).__module__ not in _PLAIN_MODULES
    if has_own_code or set(name.split(".")) & {*_READ_BY_VLLM} or getattr(layer, "_retain_weight_for_gather", False):
        raise NotTakenError("the model reads the quantized weight itself")
    return layout
