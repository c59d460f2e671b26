"""Wrote the files of stored/ with version 0.2.0, on the twin. They hold what that version added."""

import copy
import json
import os
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import save_file

import hotgemm
from hotgemm import _routing
from hotgemm._models import devices

FOLDER = Path(__file__).with_name("stored")
NEW_FORMATS = ["mxfp4", "nvfp4", "int8_weight_only"]
FORMATS = ["int4", "ternary", "int8", "fp8", "fp8_block", *NEW_FORMATS]
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 16, "head_dim": 16}
COMMON = SIZES | {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.2, "pad_token_id": 0}
COMMON |= {"bos_token_id": 1, "eos_token_id": 2}
# Every token meets every expert, so that no near tie decides a logit.
MODELS = {
    "qwen2_moe": {
        "num_experts": 2,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
    },
    "gpt_oss": {"num_local_experts": 2, "num_experts_per_tok": 2},
    "gemma2": {},
    "gpt2": {"max_position_embeddings": 8},
}


def store_weights():
    """Ragged sizes of more than one step."""
    weights = {name: hotgemm.quantize(torch.randn(3, 290).half(), name) for name in NEW_FORMATS}
    weights |= {f"{name}_stack": hotgemm.quantize(torch.randn(2, 2, 290).half(), name) for name in FORMATS}
    torch.save(weights, FOLDER / "weights.pt")
    arrays = {}
    for name, weight in weights.items():
        parts = weight.state_dict() | {"packed": weight._stored, "n_k_kind": torch.tensor(weight._for_operators)}
        arrays |= {f"{name}.{part}": tensor.numpy() for part, tensor in parts.items()}
    np.savez_compressed(FOLDER / "packed.npz", **arrays)
    return {name: weight.dequantize(torch.float32) for name, weight in weights.items()}


class Products(torch.nn.Module):
    """Every new operator, argument, activation and format."""

    def __init__(self):
        super().__init__()
        self.router, self.gate_up, self.down, self.gate_up_bias, self.down_bias, self.gain = (
            torch.nn.Buffer(torch.randn(shape).half() / 4)
            for shape in ((4, 32), (4, 16, 32), (4, 32, 8), (4, 16), (4, 32), (32,))
        )
        self.logits, self.offsets = torch.nn.Buffer(torch.randn(3, 4)), torch.nn.Buffer(torch.tensor([1, 1, 2, 3]))
        self.quantized = {name: hotgemm.quantize(self.router, name) for name in [*NEW_FORMATS, "int8"]}
        self.stacks = [hotgemm.quantize(self.gate_up, "nvfp4"), hotgemm.quantize(self.down, "int4")]

    def forward(self, x):
        clamped = hotgemm.ClampedSwiGLU(1, 1.702, 1)
        results = [hotgemm.linear(x, self.router, activation=each) for each in ("relu2", clamped)]
        results += [hotgemm.linear(x, self.quantized[name]) for name in NEW_FORMATS]
        codes, scales = (8 * x).to(torch.int8), x[:, :1].float().abs()
        results.append(hotgemm.linear(codes, self.quantized["int8"], x_scales=scales, out_dtype=torch.float16))

        rule = {"score": "sigmoid", "renormalize": False, "bias": self.logits[0], "groups": (2, 1), "scale": 2.5}
        results.append(hotgemm.route(self.logits, 2, **rule)[1])
        slots = hotgemm.route(self.logits, 2)
        parts = {"gate_up_bias": self.gate_up_bias, "down_bias": self.down_bias, "rms_norm": (self.gain, 0.5)}
        dense = self.gate_up, self.down
        results.append(hotgemm.experts(x, *dense, *slots, activation=clamped, residual=x, interleaved=True, **parts))
        results.append(hotgemm.experts(x, *self.stacks, *slots, out=torch.empty_like(x), constant_weight=True))
        results.append(hotgemm.grouped_linear(x, self.gate_up, self.offsets, self.gate_up_bias, activation=clamped))
        return [*results, hotgemm.grouped_linear(x, self.stacks[0], self.offsets, out=x.new_empty(3, 16))]


def store_program(module, x, path):
    program = torch.export.export(module, (x,))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it names this machine's files
    torch.export.save(program, path)


def store_programs():
    module, x = Products(), torch.randn(3, 32).half()
    store_program(module, x, FOLDER / "products.pt2")
    store_program(torch.nn.Linear(32, 1).half(), x, FOLDER / "control.pt2")
    return {"x": x} | {f"products.{i}": result for i, result in enumerate(module(x))}


def store_models():
    tokens = torch.tensor([[3, 14, 1, 5]])
    results = {"tokens": tokens}
    for family, settings in MODELS.items():
        config = transformers.AutoConfig.for_model(family, **COMMON, **settings)
        control = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16).eval()
        for name, parameter in control.named_parameters():
            if parameter.dim() == 1 or name.endswith("bias"):
                parameter.add_(torch.rand_like(parameter) - 0.5)
        models = {"control": control, "dense": copy.deepcopy(control), "mxfp4": copy.deepcopy(control)}
        hotgemm.accelerate(models["dense"])
        hotgemm.accelerate(models["mxfp4"], quantize="mxfp4")
        for name, model in models.items():
            torch.save(model, FOLDER / f"{family}_{name}.pt")
            results[f"{family}_{name}"] = model(tokens).logits
        models["mxfp4"].save_pretrained(FOLDER / family)
    return results


def store_schemas():
    schemas = sorted(str(each) for each in torch._C._jit_get_all_schemas() if each.name.startswith("hotgemm::"))
    (FOLDER / "schemas.json").write_text(json.dumps(schemas, indent=1) + "\n")


@torch.no_grad()
def main():
    torch.ops.load_library(os.environ["HOTGEMM_TWIN_BINDING"])
    _routing.is_on_gpu = devices.is_on_hopper = lambda tensor: tensor.is_cpu
    torch.manual_seed(0)
    FOLDER.mkdir(exist_ok=True)
    store_schemas()
    save_file(store_weights() | store_programs() | store_models(), FOLDER / "results.safetensors")


if __name__ == "__main__":
    main()
