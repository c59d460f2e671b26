"""Reads a layer's experts into the two stacks that `hotgemm.experts` takes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from .._quantized import merging
from .._quantized.formats import BLOCK
from .._quantized.plain import Plain
from .._quantized.weight import QuantizedWeight, from_plain
from . import mxfp4, native
from .layer import Matrix, StoredLayer
from .shards import Shards
from .stacks import Projection, Role, StoredExperts

# Vectors that a stack may hold once for all its experts, even if there are as many experts as elements.
_VECTOR_PARTS = ("weight_shape", "weight_g_idx", "g_idx")


class Experts(NamedTuple):
    """The arguments of `experts`. A weight is dense if the checkpoint's is, or if no quantized stack can hold it."""

    gate_up: Tensor | QuantizedWeight
    down: Tensor | QuantizedWeight
    gate_up_bias: Tensor | None
    down_bias: Tensor | None


@dataclass
class ExpertsReader:
    stored: StoredExperts
    shards: Shards
    decode: Callable[[StoredLayer], Matrix]
    note: Callable[[str], None]
    device: torch.device
    dtype: torch.dtype
    is_gpt_oss: bool
    is_from_llm_compressor: bool
    name_in_model: str | None

    def read(self) -> Experts:
        """One stack is finished before the other is begun, so that less than a layer is held beside the result."""
        roles = self._upward_roles()
        gate_up, gate_up_bias, padding = self._gate_up(roles)
        downs = self._matrices("down")
        if padding:
            downs = [_padded(each, 0, padding) for each in downs]
        down, down_bias = self._stack([downs], None)
        *experts, n, hidden = gate_up.shape
        fitting = [[*experts, hidden, n // 2], *([[*experts, hidden, n]] if len(roles) == 1 else [])]
        if list(down.shape) not in fitting:
            self._refuse(f"have a down projection of shape {list(down.shape)} after one of {list(gate_up.shape)}")
        return Experts(gate_up, down, gate_up_bias, down_bias)

    def _upward_roles(self) -> list[Role]:
        roles = sorted(self.stored.roles.keys() - {"down"})
        if "down" not in self.stored.roles or not (len(roles) == 1 or roles == ["gate", "up"]):
            found = ", ".join(next(iter(each.values())).matrix_key for each in self.stored.roles.values())
            self._refuse(f"must have down projections after gate and up ones, but have only such as {found}")
        return roles

    def _gate_up(self, roles: list[Role]) -> tuple[Tensor | QuantizedWeight, Tensor | None, int]:
        """The first stack, its bias, and how many rows of zeros gate and up each gained."""
        halves = [self._matrices(role) for role in roles]
        if len({(len(each), matrix.weight.shape) for each in halves for matrix in each}) > 1:
            self._refuse("must have as many gate projections as up projections, all of one shape")
        n = halves[0][0].weight.shape[-2]
        rows, padding = None, 0
        if self._is_interleaved():
            rows = torch.arange(n * len(halves), device=self.device).view(-1, 2).T.flatten()
        elif len(halves) == 2 and n % BLOCK and self._is_all_in_blocks(halves):
            # Gate and up would meet inside a block, with two scales. Zeros add nothing to the layer's result.
            padding = -n % BLOCK
            halves = [[_padded(matrix, padding, 0) for matrix in each] for each in halves]
        return *self._stack(halves, rows), padding

    def _is_interleaved(self) -> bool:
        """Whether gate and up rows alternate, as they do in gpt-oss until a writer sorts them."""
        if "gate_up" not in self.stored.roles:
            # llm-compressor cuts the alternating matrix in two, and calls the halves gate and up. AutoRound sorts the
            # rows first, and so did the versions of llm-compressor that nested "experts" in "experts".
            return (
                self.is_gpt_oss and self.is_from_llm_compressor and not self.stored.prefix.endswith("experts.experts")
            )
        keys = [part for each in self.stored.projections for part in each.keys]
        return (self.is_gpt_oss or mxfp4.BLOCKS in keys) and native.PARTS["codes"] not in keys

    @staticmethod
    def _is_all_in_blocks(halves: list[list[Matrix]]) -> bool:
        weights = [matrix.weight for each in halves for matrix in each]
        return all(isinstance(weight, Plain) and weight.header.group[0] == BLOCK for weight in weights)

    def _stack(self, halves: list[list[Matrix]], rows: Tensor | None) -> tuple[Tensor | QuantizedWeight, Tensor | None]:
        """Empties `halves`, whose rows it joins, so that their memory is free before the stack is packed."""
        if len({matrix.weight.shape for each in halves for matrix in each}) > 1:
            self._refuse("must all have the same shape")
        experts = list(zip(*halves, strict=True))
        for each in halves:
            each.clear()
        bias = _stacked_bias(experts)
        if bias is not None and rows is not None:
            bias = bias[:, rows]
        weight = self._quantized_stack(experts, rows)
        if weight is None:
            return self._dense_stack(experts, rows), bias
        del experts
        return from_plain(weight, self.dtype, copy=False), bias

    def _quantized_stack(self, experts: list[tuple[Matrix, ...]], rows: Tensor | None) -> Plain | None:
        weights = [matrix.weight for each in experts for matrix in each]
        plains = [weight for weight in weights if isinstance(weight, Plain)]
        if not plains:
            return None
        if plains[0].header.experts:  # saved by hotgemm, as it is needed
            return plains[0]
        try:
            if len(plains) < len(weights):
                raise ValueError("only some are quantized")
            alike, parts = merging.alike(plains), len(experts[0])
            joined = (merging.concatenate(alike[first : first + parts]) for first in range(0, len(alike), parts))
            ordered = joined if rows is None else (merging.select_rows(each, rows) for each in joined)
            return merging.stack(ordered, len(experts))
        except ValueError as error:
            cause = str(error).removeprefix("hotgemm: ").partition(", but")[0]
            self.note(f"Some experts were dequantized to {self.dtype}, since no quantized stack holds them: {cause}.")
            return None

    def _dense_stack(self, experts: list[tuple[Matrix, ...]], rows: Tensor | None) -> Tensor:
        n, k = experts[0][0].weight.shape
        result = torch.empty(len(experts), n * len(experts[0]), k, dtype=self.dtype, device=self.device)
        for target, matrices in zip(result, experts, strict=True):
            parts = [each.dequantize(self.dtype) if isinstance(each, Plain) else each for each, *_ in matrices]
            target.copy_(torch.cat(parts) if rows is None else torch.cat(parts)[rows])
        return result

    def _matrices(self, role: Role) -> list[Matrix]:
        matrices = [self.decode(layer) for layer in self._layers(role)]
        if any(each.rms_norm is not None for each in matrices):
            self._refuse("have norms of their own, which a stack cannot hold")
        return matrices

    def _layers(self, role: Role) -> Iterator[StoredLayer]:
        """Each expert's projection as a linear layer, which the format's own reader can decode."""
        by_expert = self.stored.roles[role]
        if by_expert.keys() == {None}:
            yield from self._unstacked(by_expert[None], role)
            return
        for expert in range(len(by_expert)):
            if expert not in by_expert:
                self._refuse(f"lack the {role} projection of expert {expert}")
            yield self._layer(by_expert[expert], f"{expert}.{role}_proj")

    def _unstacked(self, projection: Projection, role: Role) -> Iterator[StoredLayer]:
        whole = self._layer(projection, f"{role}_proj")
        if projection.matrix_part == native.PARTS["codes"]:
            yield whole
            return
        count, is_transposed = self._shape(projection)[0], self._is_transposed()
        if count == 0:
            self._refuse("must be one at least")
        tensors = {part: whole.take(part) for part in projection.keys}
        for expert in range(count):
            own = {}
            for part, tensor in tensors.items():
                is_shared = tensor.shape[:1] != (count,) or (tensor.dim() == 1 and part in _VECTOR_PARTS)
                own[part] = tensor if is_shared else tensor[expert]
                own[part] = own[part].T if is_transposed and own[part].dim() == 2 else own[part]
            yield replace(whole, parts=set(own), tensors=own)

    def _is_transposed(self) -> bool:
        """Whether K is the stacks' middle axis, as in Llama 4. However K is packed, the two shapes tell together."""
        stacked = {role: by_expert[None] for role, by_expert in self.stored.roles.items() if None in by_expert}
        up, down = stacked.get(self._upward_roles()[0]), stacked.get("down")
        if up is None or down is None or not {up.matrix_part, down.matrix_part} <= {"weight", "weight_packed"}:
            return False
        rows, columns = self._shape(up)[1], self._shape(down)[2]
        return rows < columns or (rows == columns and "gate_up" in stacked)

    def _shape(self, projection: Projection) -> list[int]:
        return self.shards.shape(projection.matrix_key)

    def _layer(self, projection: Projection, usual_name: str) -> StoredLayer:
        """The settings may call it by its usual name, under either prefix, or may name all the experts at once."""
        prefixes = [self.stored.prefix, *([self.name_in_model] if self.name_in_model else [])]
        aliases = [*(f"{prefix}.{usual_name}" for prefix in prefixes), *prefixes]
        parts = set(projection.keys)
        return StoredLayer(projection.name, parts, self.shards, self.device, self.note, aliases, projection.keys)

    def _refuse(self, problem: str) -> NoReturn:
        raise ValueError(f"hotgemm: the checkpoint's experts {self.stored.prefix} {problem}")


def _stacked_bias(experts: Sequence[tuple[Matrix, ...]]) -> Tensor | None:
    """Zeros stand for a bias that only some of the projections lack."""
    matrices = [matrix for each in experts for matrix in each]
    first = next((each.bias for each in matrices if each.bias is not None), None)
    if first is None or first.dim() == 2:
        return first
    return torch.cat([torch.zeros_like(first) if each.bias is None else each.bias for each in matrices]).view(
        len(experts), -1
    )


def _padded(matrix: Matrix, rows: int, columns: int) -> Matrix:
    """With more rows or columns, of zeros."""
    weight, bias = matrix.weight, matrix.bias
    if isinstance(weight, Plain) and weight.header.group == (BLOCK, BLOCK):
        # The last block only fills up, so the scales stay as they are.
        header = replace(weight.header, n=weight.header.n + rows, k=weight.header.k + columns)
        weight = Plain(header, **weight.arrays() | {"codes": F.pad(weight.codes, (0, columns, 0, rows))})
    else:
        weight = F.pad(weight.dequantize(torch.float32) if isinstance(weight, Plain) else weight, (0, columns, 0, rows))
    return Matrix(weight, None if bias is None else F.pad(bias, (0, rows)), None)
