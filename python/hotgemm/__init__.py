"""Matrix multiplication for LLM inference on NVIDIA GPUs."""

from . import compat
from ._activations import ClampedSwiGLU
from ._checkpoints.checkpoint import load_checkpoint
from ._experts import experts
from ._explain import explain, explain_experts, explain_grouped_linear
from ._grouped import grouped_linear
from ._linear import linear
from ._matmul import matmul
from ._models.accelerate import accelerate, restore
from ._models.pretrained import from_pretrained
from ._ops import capi as _capi
from ._options import options
from ._quantized.weight import QuantizedWeight, quantize
from ._route import route

__all__ = [
    "ClampedSwiGLU",
    "QuantizedWeight",
    "accelerate",
    "compat",
    "experts",
    "explain",
    "explain_experts",
    "explain_grouped_linear",
    "from_pretrained",
    "grouped_linear",
    "linear",
    "load_checkpoint",
    "matmul",
    "options",
    "quantize",
    "restore",
    "route",
]
__version__: str = _capi.build_info()["version"]
