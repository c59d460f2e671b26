"""`store.py FOLDER` wrote the files of stored/ that hold kernels' bytes or merged layers, with 0.1.1 on the twin."""

import copy
import os
import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import save_file

import hotgemm
from hotgemm import _routing
from hotgemm._models import devices

FORMATS = ["int4", "ternary", "int8", "fp8", "fp8_block"]
ACTIVATIONS = ["relu", "gelu", "gelu_tanh", "silu", "swiglu", "geglu", "relu2_glu"]


def store_packed(folder):
    """Ragged sizes of more than one step, and for fp8_block more than one block each way."""
    matrix = torch.randn(5, 600).half()
    blocks = torch.zeros(130, 130).half()
    blocks[[0, 1, 127, 128, 129]] = torch.randn(5, 130).half()
    weights = {name: hotgemm.quantize(blocks if name == "fp8_block" else matrix, name) for name in FORMATS}
    weights |= {f"int4_{size or 'row'}": hotgemm.quantize(matrix, "int4", group_size=size) for size in (32, 64, None)}
    order = torch.randperm(600, dtype=torch.int32)
    weights["int4_reordered"] = hotgemm.QuantizedWeight(weights["int4_32"].state_dict() | {"order": order})
    arrays = {}
    for name, weight in weights.items():
        parts = weight.state_dict() | {"packed": weight._stored, "n_k_kind": torch.tensor(weight._for_operators)}
        arrays |= {f"{name}.{part}": tensor.numpy() for part, tensor in parts.items()}
    np.savez_compressed(folder / "packed.npz", **arrays)


class Products(torch.nn.Module):
    """Every operator that a program can hold, with every flag, activation and format."""

    def __init__(self):
        super().__init__()
        self.weight, self.bias, self.gain = (
            torch.nn.Buffer(torch.randn(shape).half() / 4) for shape in ((8, 64), (8,), (64,))
        )
        self.quantized = [hotgemm.quantize(self.weight, name) for name in FORMATS]

    def forward(self, x):
        weight, bias = self.weight, self.bias
        y = hotgemm.linear(x, weight, bias, constant_weight=True)
        results = [y, hotgemm.linear(x, weight, rms_norm=(self.gain, 0.5), residual=y, out_dtype=torch.float32)]
        results += [hotgemm.linear(x, weight, activation=name) for name in ACTIVATIONS]
        results += [hotgemm.linear(x, each, bias) for each in self.quantized]
        results += [hotgemm.linear(x, each, out=torch.empty_like(y)) for each in (weight, self.quantized[0])]
        results.append(hotgemm.matmul(x, weight.T, out=y.clone(), alpha=0.5, beta=2.0))
        with hotgemm.options(batch_invariant=True, portable=True, sm_limit=3):
            results.append(hotgemm.matmul(x, weight.T, alpha=-2.0))
        return results


def store_program(module, x, path):
    program = torch.export.export(module, (x,))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it names this machine's files
    torch.export.save(program, path)


def store_programs(folder):
    module, x = Products(), torch.randn(3, 64).half()
    store_program(module, x, folder / "products.pt2")
    store_program(torch.nn.Linear(64, 1).half(), x, folder / "control.pt2")
    return {"x": x} | {f"products.{i}": result for i, result in enumerate(module(x))}


def store_llamas(folder):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 16}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(**sizes, **heads, attention_bias=True, initializer_range=0.2)
    control = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16).eval()
    for parameter in control.parameters():
        if parameter.dim() == 1:
            parameter.add_(torch.rand_like(parameter) - 0.5)
    models = {"control": control, "dense": copy.deepcopy(control), "int4": copy.deepcopy(control)}
    hotgemm.accelerate(models["dense"])
    hotgemm.accelerate(models["int4"], quantize="int4")
    for name, model in models.items():
        torch.save(model, folder / f"llama_{name}.pt")
    tokens = torch.tensor([[3, 14, 1, 5]])
    return {"tokens": tokens} | {f"llama_{name}": model(tokens).logits for name, model in models.items()}


@torch.no_grad()
def main(folder):
    torch.ops.load_library(os.environ["HOTGEMM_TWIN_BINDING"])
    _routing.is_on_gpu = devices.is_on_hopper = lambda tensor: tensor.is_cpu
    torch.manual_seed(0)
    folder.mkdir(exist_ok=True)
    store_packed(folder)
    save_file(store_programs(folder) | store_llamas(folder), folder / "results.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
