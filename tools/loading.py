"""Measures the time and the memory that loading a quantized mixture of experts takes. Needs Linux."""

from __future__ import annotations

import json
import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated

import torch
import transformers
import typer
from safetensors.torch import save_file

import hotgemm

GROUP = 128


def write_gptq(folder: Path, layers: int, experts: int, hidden: int, intermediate: int) -> None:
    """A Qwen3-MoE whose experts alone are quantized. They are stored one by one, in a file for each layer."""
    settings = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True}
    sizes = {"num_hidden_layers": layers, "num_experts": experts, "moe_intermediate_size": intermediate}
    config = transformers.AutoConfig.for_model("qwen3_moe", hidden_size=hidden, vocab_size=1024, **sizes)
    with torch.device("meta"):
        dense = transformers.AutoModelForCausalLM.from_config(config).state_dict().items()
    rest = {key: torch.randn(each.shape).half() for key, each in dense if ".experts." not in key}
    save_file(rest, folder / "rest.safetensors")
    config.update({"quantization_config": settings, "dtype": "float16"})
    config.save_pretrained(folder)

    shapes = {"gate": (intermediate, hidden), "up": (intermediate, hidden), "down": (hidden, intermediate)}
    one_layer: dict[str, torch.Tensor] = {}
    files = dict.fromkeys(rest, "rest.safetensors")
    for expert in range(experts):
        for name, (n, k) in shapes.items():
            parts = {
                "qweight": torch.randint(2**31, (k // 8, n), dtype=torch.int32),
                "qzeros": torch.full((k // GROUP, n // 8), 0x77777777, dtype=torch.int32),
                "scales": torch.rand(k // GROUP, n, dtype=torch.float16),
            }
            one_layer |= {f"mlp.experts.{expert}.{name}_proj.{part}": each for part, each in parts.items()}
    for layer in range(layers):
        tensors = {f"model.layers.{layer}.{key}": each for key, each in one_layer.items()}
        save_file(tensors, folder / f"{layer}.safetensors")
        files |= dict.fromkeys(tensors, f"{layer}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def load(folder: Path, device: torch.device, *, as_model: bool) -> int:
    """Returns the bytes that the model takes."""
    if as_model:
        return int(hotgemm.from_pretrained(folder, device_map=device).get_memory_footprint())
    return sum(each.nbytes for each in hotgemm.load_checkpoint(folder, device, stack_experts=True).values())


def host_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(folder: Path, warm_up: Path, device: torch.device, *, as_model: bool) -> tuple[float, int, int, int]:
    """Seconds, the model's bytes, and the most bytes beyond those on the host and on the GPU."""
    transformers.logging.disable_progress_bar()
    load(warm_up, device, as_model=as_model)  # so that the libraries' code is in memory
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = host_bytes("VmRSS"), time.perf_counter()
    model = load(folder, device, as_model=as_model)
    seconds, host = time.perf_counter() - start, host_bytes("VmHWM") - before
    if device.type == "cpu":
        return seconds, model, host - model, 0
    return seconds, model, host, torch.cuda.memory_stats(device)["requested_bytes.all.peak"] - model


def main(
    layers: Annotated[list[int], typer.Argument(help="A checkpoint is written and loaded for each of these depths.")],
    experts: int = 128,
    hidden: int = 512,
    intermediate: int = 256,
    device: str = "cpu",
    *,
    as_model: Annotated[bool, typer.Option(help="Measures from_pretrained, and not load_checkpoint.")] = False,
) -> None:
    print("layers  seconds  model MB  a layer MB  beyond it: host MB  GPU MB")
    for count in layers:
        with (
            tempfile.TemporaryDirectory() as folder,
            tempfile.TemporaryDirectory() as warm_up,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process,
        ):
            write_gptq(Path(folder), count, experts, hidden, intermediate)
            write_gptq(Path(warm_up), 1, 8, hidden, intermediate)
            job = fresh_process.submit(measure, Path(folder), Path(warm_up), torch.device(device), as_model=as_model)
            seconds, *sizes = job.result()
        model, host, gpu = (size / 1e6 for size in sizes)
        print(f"{count:6} {seconds:8.1f} {model:9.0f} {model / count:11.1f} {host:19.1f} {gpu:7.1f}", flush=True)


if __name__ == "__main__":
    typer.run(main)
