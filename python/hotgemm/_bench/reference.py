"""What a model should compute: transformers' own modules, on the matrices that the model's weights stand for."""

import copy
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._models import experts, layers
from .._models.quantized_experts import QuantizedExperts


class Reference(NamedTuple):
    logits: Tensor  # after each prompt's last token
    product_difference: float  # the largest of any of hotgemm's modules, when it is given transformers' input


def compute(model: Any, config: Any, prompts: Tensor) -> Reference:
    """`config` is the model's from before `accelerate`. Only one module is dequantized at a time."""
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        plain = AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=model.dtype).eval()
    differences = [torch.zeros(())]

    def lend(ours: nn.Module, module: nn.Module, arguments: Any) -> None:
        module._parameters.update(_dense_parameters(ours, module))

    def compare(ours: nn.Module, module: nn.Module, arguments: Any, result: Tensor) -> None:
        module._parameters.update(dict.fromkeys(module._parameters.keys() - ours._parameters.keys()))
        last_token = [each.flatten(0, -2)[-1:] for each in arguments]
        differences.append(difference(ours(*last_token), result.flatten(0, -2)[-1:]))

    for name, module in plain.named_modules():
        ours = model.get_submodule(name)
        if isinstance(ours, (layers.Layer, experts.Experts)):
            module.register_forward_pre_hook(functools.partial(lend, ours))
            module.register_forward_hook(functools.partial(compare, ours))
        module._parameters.update(ours._parameters)
        module._buffers.update({key: ours._buffers[key] for key in module._buffers})
    logits = plain(input_ids=prompts, use_cache=False).logits[:, -1:]
    return Reference(logits.float().cpu(), torch.stack([each.cpu() for each in differences]).max().item())


def difference(found: Tensor, expected: Tensor) -> Tensor:
    size = expected.float().norm().clamp(min=torch.finfo().tiny)
    return torch.div((found.float() - expected.float()).norm(), size)


def _dense_parameters(ours: Any, module: Any) -> dict[str, Any]:
    """In the layout of `module`."""
    parameters = dict(ours._parameters)
    if isinstance(ours, layers.QuantizedLinear):
        matrix = ours.dequantize()
        parameters["weight"] = matrix.T if layers.is_transposed(module) else matrix
    elif isinstance(ours, QuantizedExperts):
        parameters |= {name: stack.dequantize() for name, stack in ours.quantized().items()}
        for name, tensor in parameters.items():
            if name.startswith("gate_up_proj") and ours.is_concatenated and not module.is_concatenated:
                tensor = torch.stack(tensor.chunk(2, dim=1), dim=2).flatten(1, 2)
            parameters[name] = tensor.mT if module.is_transposed and tensor.dim() == 3 else tensor
    return parameters
