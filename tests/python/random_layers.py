"""Random layers as each writer stores them. Each function takes N and K, and gives a `Sample` and its matrix.

Every scale has so few bits that the matrix is exact in fp32.
"""

import checkpoints
import torch
from checkpoints import AWQ_ROWS, Sample, packed, scheme

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def scales_near(size, *shape):
    return torch.randint(8, 16, shape) / 8 * size


def spread(scales, n, k, rows, columns):
    return scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[:n, :k]


def integers(n, k, bits, size, groups=None):
    """Codes, zero points, scales and their matrix."""
    count, groups = -(-k // size), torch.arange(k) // size if groups is None else groups
    codes, zeros = torch.randint(2**bits, (n, k)), torch.randint(1, 2**bits - 1, (n, count))
    scales = scales_near(2.0 ** -(bits + 2), n, count)
    return codes, zeros, scales.half(), (codes - zeros[:, groups]) * scales[:, groups]


def fp4(n, k):
    codes = torch.randint(16, (n, k))
    return (codes[:, ::2] | codes[:, 1::2] << 4).byte(), E2M1[codes]


def gptq(n, k, bits=4, size=32, groups=None):
    codes, zeros, scales, matrix = integers(n, k, bits, size, groups)
    parts = {"qweight": packed(codes, bits).T, "qzeros": packed(zeros.T - 1, bits), "scales": scales.T}
    parts |= {} if groups is None else {"g_idx": groups.int()}
    return Sample({"quant_method": "gptq", "bits": bits, "group_size": size}, parts), matrix


def gptq8(n, k):
    return gptq(n, k, bits=8)


def auto_round(n, k):
    sample, matrix = gptq(n, k)
    return sample.changed({"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"}), matrix


def awq(n, k):
    codes, zeros, scales, matrix = integers(n, k, 4, 32)
    qweight, qzeros = (packed(each.T.unflatten(1, (-1, 8))[..., AWQ_ROWS].flatten(1)) for each in (codes, zeros))
    return Sample(checkpoints.awq().settings, {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}), matrix


def w4a16(n, k, bits=4):
    codes, zeros, scales, matrix = integers(n, k, bits, 32)
    parts = {"weight_packed": packed(codes, bits), "weight_scale": scales, "weight_shape": torch.tensor([n, k])}
    settings = checkpoints.w4a16(num_bits=bits, symmetric=False).settings
    return Sample(settings, parts | {"weight_zero_point": packed(zeros.T, bits).T}), matrix


def w8a16(n, k):
    return w4a16(n, k, bits=8)


def w8a8(n, k):
    codes, scales = torch.randint(-128, 128, (n, k)).char(), scales_near(2**-10, n, 1)
    return Sample(checkpoints.w8a8().settings, {"weight": codes, "weight_scale": scales}), codes * scales


def modelopt_fp8(n, k):
    codes, scale = torch.randn(n, k).to(torch.float8_e4m3fn), scales_near(2**-4)
    return Sample(checkpoints.modelopt().settings, {"weight": codes, "weight_scale": scale}), codes.float() * scale


def fp8_blocks(n, k):
    codes, scales = torch.randn(n, k).to(torch.float8_e4m3fn), scales_near(2**-4, -(-n // 128), -(-k // 128))
    sample = Sample(checkpoints.fp8_blocks().settings, {"weight": codes, "weight_scale_inv": scales})
    return sample, codes.float() * spread(scales, n, k, 128, 128)


def modelopt_mxfp4(n, k):
    (codes, values), exponents = fp4(n, k), torch.randint(120, 124, (n, k // 32))
    sample = Sample(checkpoints.modelopt_mxfp4().settings, {"weight": codes, "weight_scale": exponents.byte()})
    return sample, values * spread(2.0 ** (exponents - 127), n, k, 1, 32)


def compressed_mxfp4(n, k):
    sample, matrix = modelopt_mxfp4(n, k)
    settings = scheme("mxfp4-pack-quantized", num_bits=4, type="float", strategy="group", group_size=32)
    return Sample(settings, sample.changed(weight=None, weight_packed=sample.parts["weight"]).parts), matrix


def gpt_oss(n, k):
    sample, matrix = modelopt_mxfp4(n, k)
    parts = {"weight_blocks": sample.parts["weight"].view(n, -1, 16), "weight_scales": sample.parts["weight_scale"]}
    return Sample({"quant_method": "mxfp4"}, parts), matrix


def deepseek_fp4(n, k):
    sample, matrix = modelopt_mxfp4(n, k)
    codes, scales = sample.parts["weight"].view(torch.int8), sample.parts["weight_scale"].view(torch.float8_e8m0fnu)
    return Sample(checkpoints.deepseek_fp4().settings, {"weight": codes, "scale": scales}), matrix


def modelopt_nvfp4(n, k, overall=None):
    (codes, values), blocks = fp4(n, k), scales_near(64, n, k // 16)
    overall = 2.0 ** torch.randint(-13, -9, ()) if overall is None else overall
    parts = {"weight": codes, "weight_scale": blocks.to(torch.float8_e4m3fn), "weight_scale_2": overall}
    return Sample(checkpoints.modelopt_nvfp4().settings, parts), values * spread(blocks, n, k, 1, 16) * overall


def compressed_nvfp4(n, k):
    sample, matrix = modelopt_nvfp4(n, k)
    codes, blocks, overall = sample.parts.values()
    parts = {"weight_packed": codes, "weight_scale": blocks, "weight_global_scale": 1 / overall.view(1)}
    return Sample(checkpoints.compressed_nvfp4().settings, parts), matrix


def bitnet(n, k):
    codes, scale = torch.randint(3, (n, k)), 2.0 ** torch.randint(2, 5, (1,))
    octets = sum(quarter << 2 * place for place, quarter in enumerate(codes.chunk(4))).byte()
    return Sample({"quant_method": "bitnet"}, {"weight": octets, "weight_scale": scale}), (codes - 1) / scale


# The format in which each is held.
WRITERS = {
    **dict.fromkeys([gptq, auto_round, awq, w4a16], "int4"),
    **dict.fromkeys([gptq8, w8a16], "int8_weight_only"),
    **dict.fromkeys([modelopt_mxfp4, compressed_mxfp4, deepseek_fp4], "mxfp4"),
    **dict.fromkeys([modelopt_nvfp4, compressed_nvfp4], "nvfp4"),
    w8a8: "int8",
    modelopt_fp8: "fp8",
    fp8_blocks: "fp8_block",
    bitnet: "ternary",
}
