"""A whole model's decoding speed and memory, before and after `accelerate`."""

import copy
import gc
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _json_files
from .._models import experts, quantization
from .._models.accelerate import accelerate
from .._quantized.formats import FORMATS, Format
from . import configurations, reference, timing
from .decoder import CACHE_TOKENS, Decoder

PROMPT_TOKENS = 16
NEW_TOKENS = CACHE_TOKENS - PROMPT_TOKENS

_DEVICE = "cuda"
_ROUNDS = 3


class _Limits(NamedTuple):
    product: float
    logits: float


# Unrelated results differ by 1.4. A deep random model magnifies each product's rounding some ten times in its logits.
_LIMITS = _Limits(product=0.02, logits=0.5)
_LIMITS_WITH_ROUNDED_X = _Limits(product=0.15, logits=0.8)


@dataclass
class Result:
    """A difference is a norm, relative to that of what transformers gives on the dequantized weights."""

    contender: str
    format: str | None
    tokens_per_second: float
    speedup: float
    peak_bytes: int
    logit_difference: float  # of the first step, in the best of the trials
    product_difference: float  # the largest of any linear layer or layer of experts, on transformers' own input
    compile_seconds: float
    layers_in_a_block: int | None

    @property
    def is_wrong(self) -> bool:
        limits = _LIMITS if self.format is None or FORMATS[self.format].x is None else _LIMITS_WITH_ROUNDED_X
        return not (self.product_difference < limits.product and self.logit_difference < limits.logits)


class Source:
    """A model that can be made again and again with the same weights. Making a source reads only the config."""

    def __init__(self, path: Path | None, dtype: torch.dtype | None) -> None:
        self.weights = None
        if path is not None and path.exists():
            self.name, settings = str(path), _json_files.read_object(path / "config.json" if path.is_dir() else path)
            has_weights = any([*path.glob("*.safetensors"), *path.glob("pytorch_model*.bin")])
            self.weights = path if has_weights and settings.get("quantization_config") is None else None
        elif name := configurations.find(str(path or configurations.DEFAULT)):
            self.name, settings = name, copy.deepcopy(configurations.BY_NAME[name])
        else:
            expected = f"a model's folder or config.json, or one of {', '.join(configurations.BY_NAME)}"
            raise ValueError(f"--generate expects {expected}, but there is no {path}")
        stored_as = settings.pop("quantization_config", None)
        unconverted = stored_as.get("modules_to_not_convert") if isinstance(stored_as, dict) else None
        self._unconverted = [str(each) for each in unconverted or ()]
        self.config = _config(settings, self.name)
        self.dtype = dtype or (torch.float16 if self.config.dtype is torch.float16 else torch.bfloat16)

    def make(self, device: str) -> Any:
        from transformers import AutoModelForCausalLM

        config = copy.deepcopy(self.config)  # `accelerate` writes to a model's own
        if self.weights is not None:
            return AutoModelForCausalLM.from_pretrained(self.weights, config=config, dtype=self.dtype).to(device)
        torch.manual_seed(0)
        with torch.device(device):
            return AutoModelForCausalLM.from_config(config, dtype=self.dtype).eval()

    def skipped(self, model: Any) -> list[str]:
        """What the published checkpoint leaves in 16 bits, as gpt-oss does its attention."""
        names = [name for name, _ in model.named_modules()]
        return [each for each in self._unconverted if any(quantization.matches(name, each) for name in names)]


def measure(source: Source, formats: Sequence[Format], *, whole_graph: bool) -> Iterator[Result]:
    """transformers, then hotgemm in 16 bits, then each format."""
    model = source.make(_DEVICE)
    vocabulary = model.config.get_text_config().vocab_size
    prompt = torch.randint(vocabulary, (1, PROMPT_TOKENS), generator=torch.Generator().manual_seed(0)).to(_DEVICE)
    first_speed, trials = None, _trials(model, prompt)
    for index, format_name in enumerate([None, None, *formats]):
        if index > 2:  # the 16-bit weights are gone
            del model
            gc.collect()
            model = source.make(_DEVICE)
        if index > 0:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "hotgemm: .*ternary")  # only the speed matters here
                accelerate(model, quantize=format_name, skip=source.skipped(model) if format_name else None)
        decoder = Decoder(model, whole_graph=whole_graph)
        if decoder.layers_in_a_block is None:
            torch.compiler.reset()  # or PyTorch 2.11 may go on running the previous contender's code
        with torch.no_grad():
            expected = reference.compute(model, source.config, trials)
            started = time.perf_counter()
            decoder.prefill(prompt)
            decoder.step()
            compile_seconds = time.perf_counter() - started
            logits, speed, peak_bytes = _time(decoder, prompt, trials)
        first_speed, size = first_speed or speed, decoder.layers_in_a_block
        del decoder
        yield Result(
            contender="hotgemm" if index else "transformers",
            format=format_name,
            tokens_per_second=speed,
            speedup=speed / first_speed,
            peak_bytes=peak_bytes,
            logit_difference=torch.stack([*map(reference.difference, logits, expected.logits)]).min().item(),
            product_difference=expected.product_difference,
            compile_seconds=compile_seconds,
            layers_in_a_block=size,
        )


def _trials(model: Any, prompt: Tensor) -> Tensor:
    """The prompts on which logits are compared.

    A near tie in a router sends a token to another expert, after which a deep random model's logits are off by half,
    even between transformers in two dtypes. A prompt of two tokens often has no such tie. A wrong kernel spoils all.
    """
    return torch.cat([prompt, prompt.roll(1)]).T if any(map(experts.is_experts, model.modules())) else prompt


def _time(decoder: Decoder, prompt: Tensor, trials: Tensor) -> tuple[Tensor, float, int]:
    """Each trial's logits as the graph gives them, the tokens a second, and the most bytes allocated."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    replay, logits = _captured(decoder.step)
    first_logits = []
    for trial in trials.split(1):
        decoder.prefill(trial)
        replay()
        first_logits.append(logits.to("cpu", torch.float32, copy=True))
    seconds = []
    for _ in range(_ROUNDS):
        decoder.prefill(prompt)
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(NEW_TOKENS):
            replay()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    return torch.cat(first_logits), NEW_TOKENS / median(seconds), torch.cuda.max_memory_allocated()


def _captured(step: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
    """A graph's replay, and the tensor that it writes."""
    outputs = []
    graph = timing.capture({"step": lambda _: outputs.append(step())}, [0])["step"]
    return graph.replay, outputs[-1]


def _config(settings: dict[str, Any], name: str) -> Any:
    try:
        from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING
    except ImportError:
        raise RuntimeError("--generate needs transformers: pip install transformers accelerate") from None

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
