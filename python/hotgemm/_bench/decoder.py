"""One greedy decoding step of a transformers model at batch 1, compiled, on a static cache."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._models import experts, fusion

CACHE_TOKENS = 128

_MOST_LAYERS_IN_A_BLOCK = 4
_MOST_WITH_EXPERTS = 2  # which take longer to compile

# Those for which `_first` and `_last` are all that the model does around its layers.
_PLAIN_MODELS = {"bitnet", "gpt_oss", "llama", "mistral", "mixtral", "olmoe", "qwen2", "qwen3", "qwen3_moe"}


class Decoder:
    """`step` reads and writes only tensors that keep their addresses, so that a CUDA graph can replay it."""

    def __init__(self, model: Any, *, whole_graph: bool, backend: Any = "inductor") -> None:
        from transformers.cache_utils import Cache, StaticLayer

        self._model = model
        self._cache_keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        depth = model.config.get_text_config().num_hidden_layers
        self._cache: Any = Cache(layers=[StaticLayer(CACHE_TOKENS) for _ in range(depth)])
        self._layer_caches = [Cache(layers=[layer]) for layer in self._cache.layers]
        self.token = torch.zeros(1, 1, dtype=torch.long, device=model.device)
        self._position = torch.zeros_like(self.token)
        self.layers_in_a_block = None if whole_graph else _layers_in_a_block(model)
        # Chosen here, because code compiled by PyTorch 2.11 does not always notice that a module has changed class.
        with torch.no_grad():
            last = fusion.FusedHead.logits if isinstance(model, fusion.FusedHead) and model.can_fuse() else _last
        pieces: list[Callable[..., Any]] = [_whole, _first, _block, last]
        self._whole, self._first, self._block, self._last = (
            torch.compile(piece, fullgraph=True, dynamic=False, backend=backend) for piece in pieces
        )

    def prefill(self, prompt: Tensor) -> None:
        """Starts afresh. All of the prompt but its last token is run, uncompiled, as `generate` does it."""
        for layer in self._cache.layers:
            if layer.is_initialized:
                layer.cumulative_length.zero_()
        positions = torch.arange(prompt.shape[1], device=prompt.device)[None]
        _whole(self._model, prompt[:, :-1], positions[:, :-1], {self._cache_keyword: self._cache})
        self.token.copy_(prompt[:, -1:])
        self._position.copy_(positions[:, -1:])

    def step(self) -> Any:
        """Replaces `token` by the next one, and returns the logits."""
        logits: Any
        with _experts_for_decoding(self._model):
            if self.layers_in_a_block is None:
                logits = self._whole(self._model, self.token, self._position, {self._cache_keyword: self._cache})
            else:
                logits = self._by_blocks(self.layers_in_a_block)
        self.token.copy_(logits.argmax(-1))
        self._position.add_(1)
        return logits

    def _by_blocks(self, size: int) -> Any:
        base = self._model.model
        layers, caches = list(base.layers), [{self._cache_keyword: cache} for cache in self._layer_caches]
        x, shared = self._first(base.embed_tokens, base.rotary_emb, self.token, self._position)
        # Compiled code depends on a layer's index. With a cache of its own, each layer can have the same one.
        for layer in layers:
            layer.self_attn.layer_idx = 0
        try:
            for start in range(0, len(layers), size):
                x = self._block(layers[start : start + size], caches[start : start + size], x, shared)
        finally:
            for index, layer in enumerate(layers):
                layer.self_attn.layer_idx = index
        return self._last(self._model, x)


@contextlib.contextmanager
def _experts_for_decoding(model: Any) -> Iterator[None]:
    """In transformers 5.17, `generate` changes to `batched_mm` after the prefill. Later ones choose at each call."""
    config = model.config.get_text_config()
    switches = config._experts_implementation == "grouped_mm"
    if switches:
        config._experts_implementation = "batched_mm"
    try:
        yield
    finally:
        if switches:
            config._experts_implementation = "grouped_mm"


def _layers_in_a_block(model: Any) -> int | None:
    window = getattr(model.config, "sliding_window", None) or CACHE_TOKENS
    if model.config.model_type not in _PLAIN_MODELS or window < CACHE_TOKENS:
        return None
    most = _MOST_WITH_EXPERTS if any(map(experts.is_experts, model.modules())) else _MOST_LAYERS_IN_A_BLOCK
    return max(size for size in range(1, most + 1) if len(model.model.layers) % size == 0)


def _whole(model: Any, tokens: Tensor, positions: Tensor, cache: dict[str, Any]) -> Any:
    return model(input_ids=tokens, position_ids=positions, use_cache=True, **cache).logits


def _first(embedding: Any, rotary: Any, token: Tensor, position: Tensor) -> tuple[Tensor, dict[str, Any]]:
    x = embedding(token)
    is_future = torch.arange(CACHE_TOKENS, device=x.device).view(1, 1, 1, -1) > position
    mask = torch.zeros_like(is_future, dtype=x.dtype).masked_fill(is_future, -torch.inf)
    return x, {"attention_mask": mask, "position_embeddings": rotary(x, position)}


def _block(layers: list[Any], caches: list[dict[str, Any]], x: Tensor, shared: dict[str, Any]) -> Tensor:
    for index, layer in enumerate(layers):
        x = layer(x, **shared, **caches[index])
    return x


def _last(model: Any, x: Tensor) -> Any:
    return model.lm_head(model.model.norm(x))
