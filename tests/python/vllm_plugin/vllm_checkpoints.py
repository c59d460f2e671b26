"""Small models in each format that vLLM loads, written without hotgemm's code, and their exact log-probabilities."""

import json
import re

import torch
import transformers
from checkpoints import AWQ_ROWS, packed
from safetensors.torch import save_file

VOCABULARY = 512
TOKENS = [(7 * i * i + 3) % VOCABULARY for i in range(12)]

_COMMON = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 64,
    "tie_word_embeddings": False,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "norm_topk_prob": True}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
FAMILIES = {
    # vLLM runs these through transformers' code, with its own layers inside.
    "llama": {"attention_bias": True, "mlp_bias": True},
    "qwen2": {"tie_word_embeddings": True},
    "olmoe": _EXPERTS | {"intermediate_size": 256},
    "qwen2_moe": _EXPERTS | {"shared_expert_intermediate_size": 512},
    "hunyuan_v1_moe": {"num_experts": 4, "moe_topk": 2, "intermediate_size": 256},  # with a router of its own
    "phi3": {},
    # For these it has models of its own.
    "mistral": {},
    "gemma2": {"tie_word_embeddings": True, "attn_logit_softcapping": None, "final_logit_softcapping": None},
    "qwen3_moe": _EXPERTS,
    "exaone_moe": {  # with a shared expert, and DeepSeek-V3's router
        **_EXPERTS,
        "num_experts": 8,
        "n_group": 4,
        "topk_group": 2,
        "routed_scaling_factor": 1.5,
        "mlp_layer_types": ["sparse"] * 2,
        "layer_types": ["sliding_attention"] * 2,
    },
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "hidden_size": 288, "intermediate_size": 96},
    # It never compiles these, which call Triton kernels between their products.
    "qwen3_5_text": _HYBRID | {"tie_word_embeddings": True},
    "qwen3_5_moe_text": _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 256},
}
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_UNQUANTIZED = ["lm_head", r"re:.*\.(gate|in_proj_[ab])$"]
_IGNORE_LISTS = {"fp8": "ignored_layers", "modelopt": "ignore", "awq": "modules_to_not_convert"}  # these take names


def _scales(k, spread, *shape):
    """Those that give a weight of `spread` codes the usual size."""
    return ((0.5 + torch.rand(shape)) / (spread * k**0.5)).bfloat16().float()


def _spread(scales, n, k):
    return scales.repeat_interleave(n // scales.shape[0], 0).repeat_interleave(k // scales.shape[1], 1)


def _affine(n, k, bits, size, symmetric):
    middle = 2 ** (bits - 1)
    codes, scales = torch.randint(1, 2 * middle, (n, k)), _scales(k, 0.6 * middle, n, k // size)
    zeros = torch.full(scales.shape, middle) + (0 if symmetric else torch.randint(-2, 3, scales.shape))
    return codes, scales.bfloat16(), zeros, (codes - _spread(zeros, n, k)) * _spread(scales, n, k)


def _gptq(bits, size, **others):
    def matrix(n, k):
        codes, scales, zeros, exact = _affine(n, k, bits, size, symmetric=True)
        parts = {"qweight": packed(codes, bits).T, "scales": scales.T, "qzeros": packed(zeros.T - 1, bits)}
        return parts, exact

    settings = {"quant_method": "gptq", "bits": bits, "group_size": size, "sym": True, "desc_act": False}
    return settings | others, matrix


def _awq():
    def words(fields):
        return packed(fields.T.unflatten(1, (-1, 8))[..., AWQ_ROWS].flatten(1))

    def matrix(n, k):
        codes, scales, zeros, exact = _affine(n, k, 4, 128, symmetric=False)
        return {"qweight": words(codes), "scales": scales.T, "qzeros": words(zeros)}, exact

    return {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}, matrix


def _compressed(stored_as, weights, activations=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    common = {"quant_method": "compressed-tensors", "format": stored_as, "ignore": _UNQUANTIZED}
    return {**common, "config_groups": {"group_0": group}}


def _w4a16(size, symmetric):
    def matrix(n, k):
        codes, scales, zeros, exact = _affine(n, k, 4, size, symmetric)
        parts = {"weight_packed": packed(codes), "weight_scale": scales, "weight_shape": torch.tensor([n, k])}
        return parts | ({} if symmetric else {"weight_zero_point": packed(zeros.T).T}), exact

    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": size, "symmetric": symmetric}
    return _compressed("pack-quantized", weights), matrix


def _eight_bit(dtype, name, shape_of_scales, **others):
    def matrix(n, k):
        codes = (40 * torch.randn(n, k)).clamp(-127, 127).to(dtype)
        scales = _scales(k, 40, *shape_of_scales(n, k))
        exact = codes.float() * _spread(scales if scales.dim() else scales.view(1, 1), n, k)
        return {"weight": codes, name: scales, **{part: torch.tensor(value) for part, value in others.items()}}, exact

    return matrix


def _w8a8(kind, dtype):
    common = {"num_bits": 8, "type": kind, "symmetric": True}
    settings = _compressed(
        f"{kind}-quantized", common | {"strategy": "channel"}, common | {"strategy": "token", "dynamic": True}
    )
    return settings, _eight_bit(dtype, "weight_scale", lambda n, k: (n, 1))


def _fp4_codes(*shape):
    codes = torch.randint(16, shape)
    return (codes[..., ::2] | codes[..., 1::2] << 4).byte(), _E2M1[codes]


def _mxfp4(*shape):
    (codes, values), exponents = _fp4_codes(*shape), torch.randint(120, 123, (*shape[:-1], shape[-1] // 32))
    return {"weight_packed": codes, "weight_scale": exponents.byte()}, values * (
        2.0 ** (exponents - 127)
    ).repeat_interleave(32, -1)


def _nvfp4(codes_name, scale_name, power, **others):
    def matrix(n, k):
        (codes, values), blocks = _fp4_codes(n, k), (64 + 128 * torch.rand(n, k // 16)).to(torch.float8_e4m3fn)
        scale = torch.tensor(1 / (128 * 3 * k**0.5))
        parts = {codes_name: codes, "weight_scale": blocks, scale_name: scale**power}
        parts |= {part: torch.tensor(value) for part, value in others.items()}
        return parts, values * _spread(blocks.float(), n, k) * scale

    return matrix


def _fp4_weights(size, strategy):
    scales = {"scale_dtype": "torch.uint8"} if size == 32 else {}
    return {"num_bits": 4, "type": "float", "strategy": strategy, "group_size": size, "symmetric": True, **scales}


def _modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "group_size": 16}


_E4M3 = torch.float8_e4m3fn
_FP8_TENSOR = _eight_bit(_E4M3, "weight_scale", lambda n, k: (), input_scale=0.05)
FORMATS = {  # the settings, and a function from N and K to a layer's tensors and the matrix that they stand for
    "bf16": (None, None),
    "gptq": _gptq(4, 128),
    "gptq8": _gptq(8, 64, lm_head=True),
    "awq": _awq(),
    "w4a16": _w4a16(128, symmetric=True),
    "w4a16_zeros": _w4a16(32, symmetric=False),
    "int8": _w8a8("int", torch.int8),
    "fp8": _w8a8("float", _E4M3),
    "fp8_static": ({"quant_method": "fp8", "activation_scheme": "static"}, _FP8_TENSOR),
    "fp8_block": (
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
        _eight_bit(_E4M3, "weight_scale_inv", lambda n, k: (-(-n // 128), k // 128)),
    ),
    "nvfp4": (
        _compressed("nvfp4-pack-quantized", _fp4_weights(16, "tensor_group")),
        _nvfp4("weight_packed", "weight_global_scale", -1),
    ),
    "mxfp4": (_compressed("mxfp4-pack-quantized", _fp4_weights(32, "group")), _mxfp4),
    "modelopt_fp8": (_modelopt("FP8"), _FP8_TENSOR),
    "modelopt_nvfp4": (_modelopt("NVFP4"), _nvfp4("weight", "weight_scale_2", 1, input_scale=0.01)),
}


def write(folder, family, name, seed=0, quantized_routers=False, **changes):
    """Returns the model that the checkpoint stands for, in transformers and in fp32."""
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **_COMMON | FAMILIES[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation="eager")
    settings, matrix = FORMATS[name]
    stored, endings = {}, ("_proj.weight", "_proj_qkv.weight", "_proj_z.weight", *[".gate.weight"] * quantized_routers)
    for key, tensor in model.state_dict().items():
        if tensor.dim() == 1 or key.endswith("bias"):
            tensor.add_(torch.rand_like(tensor) - 0.5)
        elif "embed" in key and not config.tie_word_embeddings:
            tensor.normal_()  # so that a token which goes to other experts hardly changes those after it
        else:
            tensor.normal_(std=tensor.shape[-1] ** -0.5)
        tensor.copy_(tensor.bfloat16())
    for key, tensor in model.state_dict().items():
        if family == "gpt_oss":
            stored |= _gpt_oss(key, tensor, is_quantized=matrix is not None)
        elif not (key == "lm_head.weight" and config.tie_word_embeddings):
            for layer_key, view in _matrices(key, tensor).items():
                is_quantized = layer_key.endswith(endings) or ("lm_head" in key and (settings or {}).get("lm_head"))
                stored |= _stored(layer_key, view, matrix if is_quantized else None)

    if family == "gpt_oss" and settings:
        settings = {"quant_method": "mxfp4"}
    elif settings and (ignore := _IGNORE_LISTS.get(settings["quant_method"])):
        dense = [key for key, tensor in stored.items() if tensor.dim() == 2 and tensor.dtype is torch.bfloat16]
        names = {key.removesuffix(".weight") for key in dense if key.endswith(".weight")}
        settings = settings | {ignore: sorted({"lm_head", *names})}  # a tied head is not stored
    folder.mkdir(exist_ok=True)
    described = json.loads(config.to_json_string()) | {"architectures": [type(model).__name__], "dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(described | ({"quantization_config": settings} if settings else {})))
    save_file({key: tensor.contiguous().clone() for key, tensor in stored.items()}, folder / "model.safetensors")
    return model.eval()


def register_model(folder):
    """Loads the class that vLLM would choose, so that it starts no process to inspect it."""
    from vllm import ModelRegistry

    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())


def _matrices(key, tensor):
    """Files hold each expert's matrices apart."""
    if not (stack := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", key)):
        return {key.replace("gate.e_score", "e_score"): tensor}
    names = stack[2].split("_")
    return {
        f"{stack[1]}.{expert}.{name}_proj.weight": part
        for expert, whole in enumerate(tensor)
        for name, part in zip(names, whole.chunk(len(names)), strict=True)
    }


def _stored(key, tensor, matrix):
    if matrix is None:
        return {key: tensor.bfloat16()}
    parts, exact = matrix(*tensor.shape)
    tensor.copy_(exact)
    return {key.removesuffix("weight") + part: value for part, value in parts.items()}


def _gpt_oss(key, tensor, is_quantized):
    if not (is_quantized and key.endswith(("gate_up_proj", "down_proj"))):
        return {key: tensor.bfloat16()}
    parts, exact = _mxfp4(*tensor.mT.shape)
    tensor.copy_(exact.mT)
    return {f"{key}_blocks": parts["weight_packed"].unflatten(-1, (-1, 16)), f"{key}_scales": parts["weight_scale"]}


@torch.no_grad()
def log_probabilities(model, tokens=TOKENS):
    return model(torch.tensor([tokens])).logits[0].log_softmax(-1)


def distance(found, expected):
    """Relative, and of the median token, since rounding may send a few tokens to other experts."""
    found, expected = (each - each.mean(-1, keepdim=True) for each in (found.float().cpu(), expected))
    return ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median().item()


def tolerance(name):
    """A misread tensor gives 0.5 or more."""
    return 0.15 if "fp8" in name else 0.06 if name == "int8" else 0.03
