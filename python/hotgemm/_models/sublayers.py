"""The halves of a decoder layer, each as a few products that take in the norm before them and the residual after.

A sublayer is made for the modules that a layer has at that time, and raises ValueError if it cannot stand for them.
"""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._linear import linear
from . import classes, families, writes
from .families import Around, Norm
from .layers import HotgemmLinear, Projection, QuantizedLinear
from .merged import Merged, separate

Path = tuple[str, ...]  # from a layer to one of its modules
Product = Merged | Projection

# The projections of an attention's input. Those of one row that it has are merged. Checkpoints often leave the two
# small gates of linear attention in 16 bits, so they are a row of their own.
_ATTENTION_INPUTS = (
    ("q_proj", "k_proj", "v_proj", "qkv_proj", "q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z", "in_proj_qkvz"),
    ("in_proj_b", "in_proj_a", "in_proj_ba"),
)


class Half:
    """Runs a half as transformers does, by calling its modules."""

    def __init__(self, layer: classes.Derived, blocks: Sequence[str], around: Around) -> None:
        self.block = next((name for name in blocks if name in layer._modules), blocks[0])
        self.before, self.after = around
        self._is_scaled = families.of(layer.original).scales_residual

    def __call__(self, layer: Any, x: Tensor, keywords: dict[str, Any] | None) -> Tensor:
        """`keywords` are an attention's."""
        block, inputs = layer._modules[self.block], self.start(layer, x)
        return self.finish(layer, x, block(inputs) if keywords is None else block(hidden_states=inputs, **keywords))

    def start(self, layer: Any, x: Tensor) -> Any:
        return x if self.before is None else layer._modules[self.before](x)

    def finish(self, layer: Any, x: Tensor, y: Any) -> Tensor:
        y = y[0] if isinstance(y, tuple) else y
        y = y if self.after is None else layer._modules[self.after](y)
        return torch.add(x, y, alpha=self.scale(layer))

    def scale(self, layer: Any) -> Any:
        return layer.residual_multiplier if self._is_scaled else 1

    def ends_with_its_block(self, layer: Any) -> bool:
        if self.after is None:
            return True
        after = layer._modules[self.after]
        return type(after) is nn.Dropout and not (after.training and after.p) and not writes.has_hooks(after)


class Sublayer(ABC):
    """A fused half of a layer.

    Attributes:
        parts: The modules that it stands for, and does not call.
        notes: What it could not fuse.
    """

    def __init__(self, layer: nn.Module, half: Half, known: Sequence[Merged]) -> None:
        self.half = half
        self.parts: list[tuple[Path, nn.Module]] = []
        self.merged: list[tuple[list[Path], Merged]] = []
        self.notes: list[str] = []
        self._singles: list[Projection] = []
        self._plan(layer, known)
        if len({each.device for _, part in self.parts for each in _tensors(part)}) > 1:
            raise ValueError("its weights lie on several devices")
        self._norm = None
        if half.before is not None and _is_plain_norm(layer._modules[half.before]):
            self._norm = self._take(layer, (half.before,))
        elif half.before is not None:
            self.notes.append(f"{half.before} is no RMS norm that hotgemm knows, or has a hook")
        if not half.ends_with_its_block(layer):
            self.notes.append("a norm or a dropout comes before the residual")
        elif not self._can_scale(half.scale(layer)):
            self.notes.append("a multiplier comes before the residual")

    def __call__(self, layer: Any, x: Tensor, norm: Norm | None, keywords: Any, is_constant: bool) -> Tensor:
        half = self.half
        inputs, scale = x if norm is not None else half.start(layer, x), half.scale(layer)
        if half.ends_with_its_block(layer) and self._can_scale(scale):
            return self._run(inputs, norm, x, scale, keywords, is_constant)
        return half.finish(layer, x, self._run(inputs, norm, None, 1, keywords, is_constant))

    def stand_ins(self, is_constant: bool) -> dict[str, Any]:
        """For the layer's own `forward`: a block that takes in the norm, and in the norm's place nothing."""
        norm = self.norm()

        def block(hidden_states: Tensor, **keywords: Any) -> Any:
            y = self._run(hidden_states, norm, None, 1, keywords, is_constant)
            return (y, None) if isinstance(self, Attention) else y

        children: dict[str, Any] = {self.half.block: block}
        if self.half.before is not None and norm is not None:
            children[self.half.before] = classes.unchanged
        return children

    def norm(self) -> Norm | None:
        return None if self._norm is None else families.rms_norm(self._norm)

    def stands_for(self, layer: nn.Module) -> bool:
        for path, part in self.parts:
            if _at(layer, path) is not part or writes.is_watched(part):
                return False
        for paths, merged in self.merged:
            if not merged.stands_for([_at(layer, path) for path in paths]):
                return False
        for single in self._singles:
            if _obstacle(single) is not None or (isinstance(single, QuantizedLinear) and single.is_merged):
                return False
        return True

    def is_constant(self) -> bool:
        products: list[Product] = [*self._singles, *(merged for _, merged in self.merged)]
        return all([each.is_constant() for each in products])  # noqa: C419  (each must see its write)

    @abstractmethod
    def _plan(self, layer: Any, known: Sequence[Merged]) -> None:
        """Takes its parts. Merged weights among `known` are used again."""

    @abstractmethod
    def _run(
        self, x: Tensor, norm: Norm | None, residual: Tensor | None, scale: float, keywords: Any, is_constant: bool
    ) -> Tensor:
        """`residual + scale * block(norm(x))`."""

    def _can_scale(self, scale: float) -> bool:
        return scale == 1

    def _take(self, layer: nn.Module, path: Path, *roles: str) -> Any:
        part = _at(layer, path)
        if part is None or (roles and not families.is_a(part, *roles)):
            raise ValueError(f"{path[-1]} is of a class that hotgemm does not know")
        if writes.is_watched(part):
            raise ValueError("FSDP manages its weights" if writes.is_under_fsdp(part) else "a part of it has a hook")
        self.parts.append((path, part))
        return part

    def _projections(self, layer: nn.Module, paths: list[Path]) -> list[Projection]:
        for path in paths:
            if obstacle := _obstacle(_at(layer, path)):
                raise ValueError(obstacle)
        return [self._take(layer, path) for path in paths]

    def _product(self, layer: nn.Module, paths: list[Path], known: Sequence[Merged] = ()) -> Product:
        return self._join(paths, self._projections(layer, paths), known)

    def _join(self, paths: list[Path], projections: list[Projection], known: Sequence[Merged]) -> Product:
        if len(projections) == 1:
            if isinstance(projections[0], QuantizedLinear) and projections[0].is_merged:
                separate(projections[0])
            self._singles += projections
            return projections[0]
        try:
            same = (each for each in known if len(each.widths) == len(paths) and each.stands_for(projections))
            merged = next(same, None) or Merged(projections)
        except ValueError:
            for each in projections:
                separate(each)
            raise
        self.merged.append((paths, merged))
        return merged

    def _sub_norm(self, layer: nn.Module, path: Path) -> nn.Module | None:
        """BitNet has a norm before the last product of each half."""
        return None if _at(layer, path) is None else self._take(layer, path, "RMSNorm")


class Attention(Sublayer):
    """Rotary embeddings, the cache and attention itself remain transformers' own code."""

    def _plan(self, layer: Any, known: Sequence[Merged]) -> None:
        block = self.half.block
        self._attention = self._take(layer, (block,), "Attention", "GatedDeltaNet")
        self._output_name = "out_proj" if "out_proj" in self._attention._modules else "o_proj"
        self._output = self._product(layer, [(block, self._output_name)])
        self._inner_norm = self._sub_norm(layer, (block, "attn_sub_norm"))
        self._inputs: list[tuple[list[str], Product]] = []
        for row in _ATTENTION_INPUTS:
            if names := [name for name in row if _at(layer, (block, name)) is not None]:
                paths: list[Path] = [(block, name) for name in names]
                projections = self._projections(layer, paths)
                try:
                    self._inputs.append((names, self._join(paths, projections, known)))
                except ValueError as error:
                    self.notes.append(str(error))
                    for path, projection in zip(paths, projections, strict=True):
                        self._inputs.append(([path[-1]], self._join([path], [projection], known)))

    def _run(
        self, x: Tensor, norm: Norm | None, residual: Tensor | None, scale: float, keywords: Any, is_constant: bool
    ) -> Tensor:
        results: dict[str, Tensor] = {}

        def project(name: str, names: list[str], product: Product, masked: Tensor) -> Tensor:
            # Linear attention first zeroes the tokens that are padding, which the norm leaves at zero.
            if name not in results:
                y = linear(masked, *product.operands(), rms_norm=norm, constant_weight=is_constant)
                columns = y.split_with_sizes(product.widths, -1) if isinstance(product, Merged) else [y]
                for index, each in enumerate(names):
                    results[each] = columns[index]
            return results[name]

        def output(y: Tensor) -> Tensor:
            return _last_product(self._output, y, self._inner_norm, residual, is_constant)

        children: dict[str, Any] = {self._output_name: output, "attn_sub_norm": classes.unchanged}
        for names, product in self._inputs:
            for name in names:
                children[name] = functools.partial(project, name, names, product)
        result = type(self._attention).forward(classes.StandIn(self._attention, children), x, **keywords)
        y: Tensor = result[0] if isinstance(result, tuple) else result
        return y


class GatedMlp:
    """A sublayer's MLP, or its shared expert, as two products."""

    def __init__(self, owner: Sublayer, layer: nn.Module, path: Path, known: Sequence[Merged]) -> None:
        children = owner._take(layer, path, "MLP")._modules
        function = owner._take(layer, (*path, "act_fn" if "act_fn" in children else "activation_fn"))
        self.activation = families.gated_activation(function)
        if self.activation is None:
            raise ValueError("hotgemm has no gated form of its activation")
        self.down = owner._product(layer, [(*path, "down_proj")])
        self._inner_norm = owner._sub_norm(layer, (*path, "ffn_sub_norm"))
        names = ["gate_up_proj"] if "gate_up_proj" in children else ["gate_proj", "up_proj"]
        self.gate_up = owner._product(layer, [(*path, name) for name in names], known)

    def __call__(self, x: Tensor, norm: Norm | None, residual: Tensor | None, is_constant: bool) -> Tensor:
        operands = self.gate_up.operands()
        inner = linear(x, *operands, rms_norm=norm, activation=self.activation, constant_weight=is_constant)
        return _last_product(self.down, inner, self._inner_norm, residual, is_constant)


class FeedForward(Sublayer):
    def _plan(self, layer: Any, known: Sequence[Merged]) -> None:
        self._mlp = GatedMlp(self, layer, (self.half.block,), known)

    def _run(
        self, x: Tensor, norm: Norm | None, residual: Tensor | None, scale: float, keywords: Any, is_constant: bool
    ) -> Tensor:
        return self._mlp(x, norm, residual, is_constant)


def _last_product(
    product: Product, x: Tensor, norm: nn.Module | None, residual: Tensor | None, is_constant: bool
) -> Tensor:
    rms_norm = None if norm is None else families.rms_norm(norm)
    return linear(x, *product.operands(), rms_norm=rms_norm, residual=residual, constant_weight=is_constant)


def _at(module: Any, path: Path) -> Any:
    for name in path:
        module = None if module is None else module._modules.get(name)
    return module


def _obstacle(projection: Any) -> str | None:
    if type(projection) is QuantizedLinear:
        return None if projection.rms_norm is None else "a projection has a norm of its own"
    if type(projection) is not HotgemmLinear:
        return "a projection has an adapter" if hasattr(projection, "base_layer") else "a projection is left as it was"
    if writes.is_under_fsdp(projection):
        return "FSDP manages its weights"
    return None if projection.runs_our_kernels() else "PyTorch runs its projections"


def _is_plain_norm(module: Any) -> bool:
    return families.is_a(module, "RMSNorm") and not writes.is_watched(module)


def _tensors(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(recurse=False), *module.buffers(recurse=False)]
