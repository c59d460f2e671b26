"""Saves a real engine's log-probabilities.

vllm_engine.py CHECKPOINT RESULT [eager] [sleep] [vllm_wins] [fp16] [draft]
"""

import importlib
import os
import sys
from pathlib import Path

import torch
from torch._dynamo.utils import counters
from vllm import LLM, SamplingParams
from vllm_checkpoints import TOKENS, VOCABULARY, register_model

STEPS = 8


def table(steps):
    return torch.tensor([[step[token].logprob for token in range(VOCABULARY)] for step in steps])


def generate(llm):
    """Three sequences, which a CUDA graph for four decodes. Gives the first's tokens and their successors' chances."""
    sampling = SamplingParams(
        temperature=0,
        max_tokens=STEPS,
        ignore_eos=True,
        detokenize=False,
        logprobs=VOCABULARY,
        prompt_logprobs=VOCABULARY,
    )
    prompts = [{"prompt_token_ids": TOKENS[first:]} for first in range(3)]
    first = llm.generate(prompts, sampling, use_tqdm=False)[0]
    (output,) = first.outputs
    return {
        "prefill": table(first.prompt_logprobs[1:]),
        "decode": table(output.logprobs),
        "tokens": list(output.token_ids),
    }


def main(folder, result, *options):
    register_model(Path(folder))
    if "vllm_wins" in options:
        importlib.import_module("hotgemm._integrations.vllm.race")._MARGIN = 0
    draft = {"method": "draft_model", "model": folder, "num_speculative_tokens": 2}
    llm = LLM(
        folder,
        dtype="float16" if "fp16" in options else "auto",
        speculative_config=draft if "draft" in options else None,
        skip_tokenizer_init=True,
        max_model_len=32,
        max_num_seqs=4,
        max_logprobs=VOCABULARY,
        kv_cache_memory_bytes=2**24,
        gpu_memory_utilization=0.02,
        enable_prefix_caching=False,
        enforce_eager="eager" in options,
        enable_sleep_mode="sleep" in options,
    )
    if "sleep" in options:
        llm.sleep(level=1)
        llm.wake_up()
        llm.sleep(level=2)
        llm.wake_up()
        llm.collective_rpc("reload_weights")
    torch.save(generate(llm) | {"folded_norms": counters["hotgemm"]["folded_norms"]}, Path(result))
    sys.stdout.flush()
    os._exit(0)  # vLLM's own shutdown is slow


if __name__ == "__main__":
    main(*sys.argv[1:])
