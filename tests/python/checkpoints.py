"""Small checkpoints of one layer, written without any of hotgemm's code."""

import json
from dataclasses import dataclass

import torch
from safetensors.torch import save_file

import hotgemm

LAYER = "model.layers.0.mlp.up_proj"
AWQ_ROWS = [0, 2, 4, 6, 1, 3, 5, 7]  # in each field of a word


@dataclass
class Sample:
    settings: dict | None
    parts: dict

    def changed(self, settings=None, **parts):
        """A part that is None is left out."""
        kept = {part: tensor for part, tensor in (self.parts | parts).items() if tensor is not None}
        return Sample(self.settings | (settings or {}), kept)

    def tensors(self):
        return {f"{LAYER}.{part}": tensor.contiguous() for part, tensor in self.parts.items()}

    def save(self, folder):
        (folder / "config.json").write_text(json.dumps({"quantization_config": self.settings}))
        (folder / "model.safetensors").unlink(missing_ok=True)  # an earlier load may still have it mapped
        save_file(self.tensors(), folder / "model.safetensors")
        return folder

    def weight(self, folder, device="cpu"):
        return hotgemm.load_checkpoint(self.save(folder), device)[f"{LAYER}.weight"]

    def matrix(self, folder, device="cpu"):
        return self.weight(folder, device).dequantize(torch.float32).cpu()


def filled(word, *shape):
    return torch.full(shape, word).int()


def packed(fields, bits=4):
    """Each row's fields as int32 words, the first in the lowest bits."""
    per_word = 32 // bits
    fields = torch.nn.functional.pad(fields.long(), (0, -fields.shape[1] % per_word))
    return (fields.unflatten(1, (-1, per_word)) << torch.arange(0, 32, bits)).sum(2).int()


def fp8(*rows):
    return torch.tensor(rows).byte().view(torch.float8_e4m3fn)


def gptq(n=8, k=64, size=32, word=0xF7654321):
    groups = -(-k // size)
    return Sample(
        {"quant_method": "gptq", "bits": 4, "group_size": size},
        {
            "qweight": filled(word, k // 8, n),
            "qzeros": filled(0x77777777, groups, n // 8),
            "scales": torch.full((groups, n), 0.5).half(),
        },
    )


def gptq8():
    parts = {"qweight": filled(0xFF838000, 16, 8), "qzeros": filled(0x7F7F7F7F, 2, 2)}
    return gptq().changed({"bits": 8, "sym": True}, **parts)


def awq():
    return Sample(
        {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "GEMM"},
        {
            "qweight": filled(0x75316420, 64, 1),
            "qzeros": filled(0x88808888, 2, 1),
            "scales": torch.full((2, 8), 0.5).half(),
        },
    )


def scheme(stored_as, activations=None, **weights):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return {"quant_method": "compressed-tensors", "format": stored_as, "config_groups": {"group_0": group}}


def w4a16(**weights):
    return Sample(
        scheme("pack-quantized", **{"num_bits": 4, "strategy": "group", "group_size": 32} | weights),
        {
            "weight_packed": filled(0xF7654321, 8, 8),
            "weight_scale": torch.full((8, 2), 0.5).bfloat16(),
            "weight_shape": torch.tensor([8, 64]),
        },
    )


def w8a16():
    return w4a16(num_bits=8).changed(weight_packed=filled(0xFF838000, 8, 16))


def w4a8():
    """One code in a byte."""
    return Sample(
        scheme("int-quantized", {"dynamic": True, "strategy": "token"}, num_bits=4, strategy="group", group_size=32),
        {"weight": torch.tensor([[-7, -6, -5, -4, -3, -2, -1, 7] * 8]).char(), "weight_scale": torch.full((1, 2), 0.5)},
    )


def w8a8(activations=(("dynamic", True), ("strategy", "token")), **weights):
    return Sample(
        scheme("int-quantized", activations and dict(activations), **{"strategy": "channel"} | weights),
        {"weight": torch.tensor([[-128, 3, 127]]).char(), "weight_scale": torch.tensor([[0.5]])},
    )


def fp8_tensor():
    weight = fp8([0x38, 0xC4, 0x7E, 0x3C], [0x38] * 4)
    return Sample({"quant_method": "fp8"}, {"weight": weight, "weight_scale": torch.tensor(0.25)})


def fp8_blocks(n=256, k=256):
    return Sample(
        {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
        {"weight": fp8([0x44]).repeat(n, k), "weight_scale_inv": torch.tensor([[0.5, 0.25], [2, 4]])},
    )


def auto_round(packing="auto_round:auto_gptq"):
    return gptq().changed({"quant_method": "auto-round", "packing_format": packing, "data_type": "int", "sym": True})


def modelopt():
    return Sample({"quant_method": "modelopt", "quant_algo": "FP8"}, fp8_tensor().parts)


def fp4_codes():
    """A row of 32 columns that repeats 0.5, 1, 6 and -6."""
    return torch.tensor([[0x21, 0xF7] * 8]).byte()


def compressed_mxfp4():
    return Sample(
        scheme("mxfp4-pack-quantized", num_bits=4, type="float", strategy="group", group_size=32),
        {"weight_packed": fp4_codes(), "weight_scale": torch.tensor([[125]]).byte()},
    )


def compressed_nvfp4(**weights):
    return Sample(
        scheme("nvfp4-pack-quantized", num_bits=4, type="float", strategy="tensor_group", group_size=16, **weights),
        {"weight_packed": fp4_codes(), "weight_scale": fp8([0x44] * 2), "weight_global_scale": torch.tensor([4.0])},
    )


def modelopt_mxfp4():
    parts = {"weight": fp4_codes(), "weight_scale": torch.tensor([[125]]).byte()}
    return Sample({"quant_method": "modelopt", "quant_algo": "MXFP4"}, parts)


def modelopt_nvfp4():
    parts = {"weight": fp4_codes(), "weight_scale": fp8([0x44] * 2), "weight_scale_2": torch.tensor(0.25)}
    return Sample({"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}, parts)


def deepseek_fp4():
    parts = {"weight": torch.tensor([[33, -9] * 8]).char(), "scale": torch.tensor([[0.25]]).to(torch.float8_e8m0fnu)}
    return Sample(fp8_blocks().settings | {"scale_fmt": "ue8m0"}, parts)


def bitnet():
    parts = {"weight": torch.tensor([[0x92], [0x09]]).byte(), "weight_scale": torch.tensor([4.0]).bfloat16()}
    return Sample({"quant_method": "bitnet"}, parts)


def calibrate(layer):
    """Sets the scales of a layer that compressed-tensors is to compress, and returns the weight that they give."""
    from compressed_tensors import quantization

    weights, overall = layer.quantization_scheme.weights, None
    rows, columns = layer.weight_scale.shape if layer.weight_scale.dim() == 2 else (1, 1)
    groups = layer.weight.view(rows, len(layer.weight) // rows, columns, -1)
    if hasattr(layer, "weight_global_scale"):
        overall = layer.weight_global_scale.copy_(quantization.utils.generate_gparam(*layer.weight.aminmax()))
    ranges = groups.amin((1, 3)), groups.amax((1, 3))
    scales, zeros = quantization.utils.calculate_qparams(*ranges, weights, global_scale=overall)
    parameters = layer.weight_scale, layer.weight_zero_point
    for parameter, values in zip(parameters, (scales, zeros), strict=True):
        parameter.copy_(values.view_as(parameter))
    return quantization.fake_quantize(layer.weight, *parameters, weights, global_scale=overall)
