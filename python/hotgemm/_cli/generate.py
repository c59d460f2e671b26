"""`hotgemm bench --generate`."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import torch

from .._bench import generation, spelling
from . import machine, output

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def run(paths: Sequence[str], dtypes: Sequence[str], formats: Sequence[str], *, whole_graph: bool, json: bool) -> bool:
    """Whether every contender's logits were sound. Each line is printed as soon as it is measured."""
    dtypes, low_bit = spelling.dtypes(dtypes), [name for name in spelling.weight_formats(formats) if name is not None]
    if len(paths) > 1:
        raise ValueError(f"--generate expects one model, got {', '.join(paths)}")
    if len(dtypes) > 1 or not set(dtypes) <= _DTYPES.keys():
        raise ValueError(f"--generate expects --dtype bf16 or fp16, got {','.join(dtypes)}")
    source = generation.Source(Path(paths[0]).expanduser() if paths else None, _DTYPES[dtypes[0]] if dtypes else None)
    facts = machine.describe()
    if not facts["gpu"]:
        raise RuntimeError(f"--generate needs a GPU, but {facts['no_gpu_because']}")
    import transformers

    facts["transformers"] = transformers.__version__
    dtype = next(name for name, value in _DTYPES.items() if value is source.dtype)
    console = output.console(stderr=json)
    console.print(
        f"hotgemm {facts['hotgemm']}, PyTorch {facts['torch']} and transformers {facts['transformers']} on "
        f"{facts['gpu']}\n{source.name} with {'its' if source.weights else 'random'} weights: batch 1, "
        f"{generation.NEW_TOKENS} tokens after {generation.PROMPT_TOKENS}, compiled and replayed from a CUDA graph\n"
    )
    console.print(
        f"{'':25}{'tokens/s':>9}{'speed-up':>10}{'peak GiB':>10}{'logits off':>12}{'product off':>13}{'compile s':>11}"
    )
    results = []
    try:
        for result in generation.measure(source, low_bit, whole_graph=whole_graph):
            results.append(result)
            console.print(_line(result, dtype), style="bold red" if result.is_wrong else None)
    finally:
        if json:
            model = {"model": source.name, "dtype": dtype, "random_weights": source.weights is None}
            output.print_json({"machine": facts, **model, "results": [asdict(result) for result in results]})
    return not any(result.is_wrong for result in results)


def _line(result: generation.Result, dtype: str) -> str:
    return (
        f"{f'{result.contender} {result.format or dtype}':25}{result.tokens_per_second:9.1f}{result.speedup:9.3f}x"
        f"{result.peak_bytes / 2**30:10.2f}{result.logit_difference:12.1%}{result.product_difference:13.1%}"
        f"{result.compile_seconds:11.1f}{' FAILED' if result.is_wrong else ''}"
    )
