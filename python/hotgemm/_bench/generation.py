"""A whole model's decoding speed and memory, before and after `accelerate`."""

import gc
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor

from .. import _json_files
from .._models.accelerate import accelerate
from .._quantized.formats import Format
from . import models, timing
from .decoder import CACHE_TOKENS, Decoder

PROMPT_TOKENS = 16
NEW_TOKENS = CACHE_TOKENS - PROMPT_TOKENS

_DEVICE = "cuda"
_ROUNDS = 3
_LARGEST_DIFFERENCE = 0.5  # rounding gives a few percent, and unrelated logits 1.4
_LLAMA_3_1_8B = models.LLAMA_3_1_8B | {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "vocab_size": 128256,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131072,
    "rope_theta": 500000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}


@dataclass
class Result:
    contender: str
    format: str | None
    tokens_per_second: float
    speedup: float
    peak_bytes: int
    logit_difference: float  # the norm of the first step's difference from transformers', over the norm of those
    compile_seconds: float
    layers_in_a_block: int | None

    @property
    def is_wrong(self) -> bool:
        return not self.logit_difference < (_LARGEST_DIFFERENCE if self.format is None else torch.inf)


class Source:
    """A model that can be made again and again with the same weights. Making a source reads only the config."""

    def __init__(self, path: Path | None, dtype: torch.dtype | None) -> None:
        if path is not None and not path.exists():
            raise ValueError(f"--generate expects a model's folder or config.json, but there is no {path}")
        file = path / "config.json" if path is not None and path.is_dir() else path
        settings = dict(_LLAMA_3_1_8B) if file is None else _json_files.read_object(file)
        is_quantized = settings.pop("quantization_config", None) is not None
        has_weights = path is not None and any([*path.glob("*.safetensors"), *path.glob("pytorch_model*.bin")])
        self.name = "Llama-3.1-8B" if path is None else str(path)
        self.weights = path if has_weights and not is_quantized else None
        self.config = _config(settings, self.name)
        self.dtype = dtype or (torch.float16 if self.config.dtype is torch.float16 else torch.bfloat16)

    def make(self, device: str) -> Any:
        from transformers import AutoModelForCausalLM

        if self.weights is not None:
            return AutoModelForCausalLM.from_pretrained(self.weights, config=self.config, dtype=self.dtype).to(device)
        torch.manual_seed(0)
        with torch.device(device):
            return AutoModelForCausalLM.from_config(self.config, dtype=self.dtype).eval()


def measure(source: Source, formats: Sequence[Format], *, whole_graph: bool) -> Iterator[Result]:
    """transformers, then hotgemm in 16 bits, then each format."""
    model = source.make(_DEVICE)
    vocabulary = model.config.get_text_config().vocab_size
    prompt = torch.randint(vocabulary, (1, PROMPT_TOKENS), generator=torch.Generator().manual_seed(0)).to(_DEVICE)
    first: tuple[Tensor, float] | None = None
    for index, format_name in enumerate([None, None, *formats]):
        if index > 2:  # the 16-bit weights are gone
            del model
            model = source.make(_DEVICE)
        if index > 0:
            accelerate(model, quantize=format_name)
        decoder = Decoder(model, whole_graph=whole_graph)
        if decoder.layers_in_a_block is None:
            torch.compiler.reset()  # or PyTorch 2.11 may go on running the previous contender's code
        with torch.no_grad():
            started = time.perf_counter()
            decoder.prefill(prompt)
            decoder.step()
            compile_seconds = time.perf_counter() - started
            logits, speed, peak_bytes = _time(decoder, prompt)
        first = first or (logits, speed)
        difference = ((logits - first[0]).norm() / first[0].norm()).item()
        contender, size = "hotgemm" if index else "transformers", decoder.layers_in_a_block
        del decoder
        yield Result(contender, format_name, speed, speed / first[1], peak_bytes, difference, compile_seconds, size)


def _time(decoder: Decoder, prompt: Tensor) -> tuple[Tensor, float, int]:
    """The first step's logits as the graph gives them, the tokens a second, and the most bytes allocated."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    replay, logits = _captured(decoder.step)
    decoder.prefill(prompt)
    replay()
    first_logits = logits.float().cpu()
    seconds = []
    for _ in range(_ROUNDS):
        decoder.prefill(prompt)
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(NEW_TOKENS):
            replay()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    return first_logits, NEW_TOKENS / median(seconds), torch.cuda.max_memory_allocated()


def _captured(step: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
    """A graph's replay, and the tensor that it writes."""
    outputs = []
    graph = timing.capture({"step": lambda _: outputs.append(step())}, [0])["step"]
    return graph.replay, outputs[-1]


def _config(settings: dict[str, Any], name: str) -> Any:
    try:
        from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING
    except ImportError:
        raise RuntimeError("--generate needs transformers: pip install 'hotgemm[transformers]'") from None

    kind = settings.get("model_type")
    if (
        not isinstance(kind, str)
        or kind not in CONFIG_MAPPING
        or CONFIG_MAPPING[kind] not in MODEL_FOR_CAUSAL_LM_MAPPING
    ):
        raise ValueError(f"{name}: model_type must name a causal language model of transformers, but is {kind!r}")
    try:
        return CONFIG_MAPPING[kind].from_dict(settings)
    except Exception as error:  # its validators raise classes of their own
        raise ValueError(f"{name}: {error}") from None
