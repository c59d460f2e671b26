"""The plugin that vLLM finds through its `vllm.general_plugins` entry point, and calls in each of its processes.

| File | Its job |
| --- | --- |
| loader.py | where the plugin enters vLLM: as a subclass of each model loader |
| adoption.py | which layers of a new model are taken, and the log's line |
| layouts.py | vLLM's tensors of a quantized layer, as a plain weight |
| methods.py, linear.py, experts.py | the `quant_method` of a layer that was taken |
| runner.py | a layer of experts with its router, inside the compiled graph |
| mlp.py | the activation of Qwen's MLP, with or without that graph |
| fusion.py | the graph pass that folds norms, activations and residuals into the products |
| autotune.py | the numbers of tokens at which a product goes back to vLLM |
| race.py, choices.py | the timings that find them, and where their results are kept |
| their_kernels.py | our operators, computed by vLLM's kernels |
| variables.py | our variables in vLLM's list, and so in its compile cache's key |
"""

from __future__ import annotations

import logging

from ... import _options

SWITCH = "HOTGEMM_VLLM"
TESTED_VERSION = "0.35"

logger = logging.getLogger("vllm.plugins.hotgemm")  # only loggers under "vllm" have a handler


def register() -> None:
    if not _options.switch_variable(SWITCH):
        return
    import vllm

    # Layers are repacked from tensors whose layout is private to vLLM, so another version could give wrong tokens.
    if not vllm.__version__.startswith(f"{TESTED_VERSION}."):
        logger.warning("hotgemm takes nothing: it supports vLLM %s, and this is %s.", TESTED_VERSION, vllm.__version__)
        return
    from . import loader, variables

    variables.register()
    loader.register()
