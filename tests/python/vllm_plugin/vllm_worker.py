"""What a worker of vLLM does with a checkpoint, without the engine."""

import contextlib
import logging
import os
import sys
from unittest import mock

import torch
import vllm_platform  # noqa: F401
import vllm_qwen3_5
from torch import nn
from vllm_checkpoints import TOKENS, register_model

from hotgemm._integrations import vllm as plugin


class Attention(nn.Module):
    """Stands for vLLM's, which needs an engine's cache. Causal, over one sequence."""

    def __init__(self, num_heads, head_size, scale, sinks=None, **ignored):
        super().__init__()
        self.size, self.scale, self.sinks = head_size, scale, [sinks]

    def forward(self, *operands):
        q, k, v = (each.unflatten(-1, (-1, self.size)).transpose(0, 1).float() for each in operands)
        scores = q @ k.mT * self.scale + q.new_full((q.shape[1],) * 2, -torch.inf).triu(1)
        if self.sinks[0] is not None:
            scores = torch.cat([scores, self.sinks[0].float()[:, None, None].expand(-1, q.shape[1], 1)], -1)
        return (scores.softmax(-1)[..., : q.shape[1]] @ v).transpose(0, 1).flatten(1).to(operands[0].dtype)


class Worker:
    def __init__(self, folder, rank=0, **arguments):
        from vllm import distributed
        from vllm.config import set_current_vllm_config
        from vllm.engine.arg_utils import EngineArgs
        from vllm.model_executor.model_loader import get_model

        with mock.patch.dict(os.environ, HOTGEMM_VLLM="1"):
            plugin.register()
        register_model(folder)
        settings = {"skip_tokenizer_init": True, "compilation_config": {"mode": 0, "custom_ops": ["none"]}}
        self.config = EngineArgs(str(folder), **settings | arguments).create_engine_config()
        if self.config.model_config.architecture.startswith("Qwen3_5"):
            vllm_qwen3_5.stand_in()
        ranks = self.config.parallel_config.world_size
        with set_current_vllm_config(self.config), our_attention(), log() as self.log:
            distributed.init_distributed_environment(ranks, rank, f"file://{folder}/ranks", rank, "gloo")
            distributed.destroy_model_parallel()  # the groups depend on the model
            distributed.initialize_model_parallel(ranks, 1, backend="gloo")
            self.model = get_model(vllm_config=self.config)
        for each in self.model.modules():
            for switch in vars(each).keys() & {"use_fused_embedding", "use_fused_qk_norm_rope_gate"}:
                setattr(each, switch, False)  # those kernels need a GPU

    @torch.inference_mode()
    def log_probabilities(self, body=None):
        from vllm.config import set_current_vllm_config
        from vllm.forward_context import set_forward_context

        tokens = torch.tensor(TOKENS, device=self.config.device_config.device)
        with set_current_vllm_config(self.config), set_forward_context(None, self.config):
            hidden = (body or self.model)(tokens, torch.arange(len(tokens), device=tokens.device))
            return self.model.compute_logits(hidden).float().log_softmax(-1)

    def compiled(self, function):
        """The function, traced as for Inductor but run without it, and the graphs that the pass has made."""
        from torch._dynamo.backends.common import aot_autograd
        from torch._inductor.decomposition import select_decomp_table
        from torch._inductor.fx_passes.post_grad import remove_noop_ops
        from vllm.compilation.passes.inductor_pass import pass_context
        from vllm.compilation.passes.ir.inplace_functionalization import VllmIRInplaceFunctionalizationPass
        from vllm.compilation.passes.utility.noop_elimination import NoOpEliminationPass
        from vllm.config.utils import Range

        from hotgemm._integrations.vllm.fusion import FusionPass

        def fuse(module, inputs):
            remove_noop_ops(module.graph)
            FusionPass(NoOpEliminationPass(self.config))(module.graph)
            module.recompile()
            graphs.append(module.graph)
            return module

        def backend(module, inputs):
            with pass_context(Range(1, 2 * len(TOKENS))):
                VllmIRInplaceFunctionalizationPass(self.config)(module.graph)
                module.recompile()
                return aot_autograd(fw_compiler=fuse, decompositions=select_decomp_table())(module, inputs)

        graphs = []
        torch.compiler.reset()
        return torch.compile(function, backend=backend, fullgraph=True), graphs


@contextlib.contextmanager
def our_attention():
    from vllm.model_executor.layers.attention import Attention as Theirs

    with contextlib.ExitStack() as patches:
        for name, module in list(sys.modules.items()):
            if name.startswith("vllm.model_executor.models.") and vars(module).get("Attention") is Theirs:
                patches.enter_context(mock.patch.object(module, "Attention", Attention))
        yield


@contextlib.contextmanager
def log():
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    plugin.logger.setLevel(logging.INFO)
    with mock.patch.object(plugin.logger, "handlers", [handler]):
        yield lines
