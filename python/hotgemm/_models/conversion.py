"""Quantized layers that transformers splits or joins while it loads, as when a file holds q, k and v in one matrix."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import Chunk, Concatenate, Interleave, PermuteForRope, WeightConverter

from .._checkpoints.checkpoint import Checkpoint, Layer
from .._quantized.weight import concatenate, select_rows


@dataclass
class Conversion:
    """One use of a rule that only moves whole rows, which leaves every code as it is."""

    rule: WeightConverter
    first_target: str  # the key of a weight in the model
    sources: dict[str, str] = field(default_factory=dict)  # the checkpoint's layers, with the pattern that each matches

    @property
    def moves_only_rows(self) -> bool:
        return all(
            isinstance(each, PermuteForRope) or (isinstance(each, (Chunk, Concatenate, Interleave)) and each.dim == 0)
            for each in self.rule.operations
        )

    @property
    def places(self) -> list[str]:
        patterns = self.rule.target_patterns
        return [self.first_target.replace(patterns[0], each).removesuffix(".weight") for each in patterns]

    def layer(self, place: str, model: PreTrainedModel, checkpoint: Checkpoint, device: torch.device) -> Layer:
        layers = [checkpoint.layer(name, device, place) for name in self.sources]
        biases = [each.bias for each in layers if each.bias is not None]
        try:
            if len(layers) != len(self.rule.source_patterns) or len(biases) not in (0, len(layers)):
                raise ValueError("some of them, or their biases, are missing or not quantized")
            if any(each.rms_norm is not None for each in layers):
                raise ValueError("they have norms of their own")
            rows = self._rows(place, model, [each.weight.shape[0] for each in layers]).to(device)
            weight = select_rows(concatenate([each.weight for each in layers]), rows)
        except (ValueError, RuntimeError) as error:
            cause = str(error).removeprefix("hotgemm: ")
            raise ValueError(f"hotgemm: {place} cannot be made from {', '.join(self.sources)}: {cause}") from None
        return Layer(weight, torch.cat(biases)[rows] if biases else None, None)

    def _rows(self, place: str, model: PreTrainedModel, sizes: list[int]) -> Tensor:
        """Runs the rule on matrices that hold the numbers of their rows, to see where each row goes."""
        rule = copy.deepcopy(self.rule)
        numbers = torch.arange(sum(sizes), device="cpu")[:, None].split(sizes)
        for (name, pattern), rows in zip(self.sources.items(), numbers, strict=True):
            rule.add_tensor(self.first_target, name, pattern, rows)
        result = rule.convert(self.first_target, model=model, config=model.config)[f"{place}.weight"]
        return torch.flatten(result[0] if isinstance(result, list) else result)
