"""Measures what rounding to each format costs a real model. It needs no GPU: PyTorch multiplies, in fp32."""

import copy
import functools
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import typer
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import hotgemm
from hotgemm._quantized.formats import E4M3, FORMATS, Format, QuantizedX

WINDOW = 1024


def round_input(rule: QuantizedX, layer: nn.Module, arguments: tuple[Tensor]) -> Tensor:
    """As a kernel rounds x, which is by the rule for a row of weights."""
    (x,) = arguments
    columns = rule.columns or x.shape[-1]
    padded = F.pad(x, (0, -x.shape[-1] % columns))
    groups = hotgemm.quantize(padded.reshape(-1, columns), "fp8" if rule.encoding is E4M3 else "int8")
    return groups.dequantize().view_as(padded)[..., : x.shape[-1]]


def rounded(original: Any, name: Format, group_size: int) -> Any:
    model = copy.deepcopy(original)
    for layer in model.base_model.modules():
        if isinstance(layer, nn.Linear):
            layer.weight.data = hotgemm.quantize(layer.weight, name, group_size=group_size).dequantize()
            if (rule := FORMATS[name].x) is not None:
                layer.register_forward_pre_hook(functools.partial(round_input, rule))
    return model


@torch.no_grad()
def perplexity(model: Any, windows: Tensor) -> float:
    return (
        torch.stack([model(each, labels=each, use_cache=False).loss for each in windows.split(1)]).mean().exp().item()
    )


def main(name_or_path: str, text: Path, windows: int = 2) -> None:
    """Prints a dense model's perplexity on the first windows of 1024 tokens of a text."""
    model = AutoModelForCausalLM.from_pretrained(name_or_path, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name_or_path)
    ids = tokenizer(text.read_text(), truncation=True, max_length=windows * WINDOW, return_tensors="pt").input_ids
    if ids.numel() < windows * WINDOW:
        raise typer.BadParameter(f"{text} has {ids.numel()} tokens, too few for {windows} windows of {WINDOW}")
    ids = ids.view(windows, WINDOW)
    print(f"{'unquantized':32}{perplexity(model, ids):12.2f}", flush=True)
    cases: list[tuple[Format, int]] = [("int4", 32), *((each.name, 128) for each in FORMATS.values())]
    for name, group_size in cases:
        label = f"{name}, groups of {group_size}" if FORMATS[name].scales.group_sizes else name
        print(f"{label:32}{perplexity(rounded(model, name, group_size), ids):12.2f}", flush=True)


if __name__ == "__main__":
    typer.run(main)
