"""Real engines of vLLM on a GPU, with the plugin and without. Each takes up to a minute to start."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import vllm_checkpoints as checkpoints
import vllm_platform

pytestmark = vllm_platform.needs_all_of_vllm

EVERY_FORMAT = [(family, name) for name in checkpoints.FORMATS for family in ("llama", "qwen3_moe")]


@pytest.fixture
def serve(gpu, tmp_path):
    """Starts an engine for each value of HOTGEMM_VLLM, side by side, and checks each against the exact model."""
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the plugin takes layers only on Hopper")

    def start(switch, options):
        variables = {"HOTGEMM_VLLM": switch, "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        variables["PYTHONPATH"] = os.pathsep.join(sys.path)  # pytest has added the folders of the tests' helpers
        command = [sys.executable, Path(__file__).with_name("vllm_engine.py"), tmp_path, tmp_path / switch, *options]
        with (tmp_path / f"{switch}.log").open("w") as log:
            return subprocess.Popen(command, env=os.environ | variables, stdout=log, stderr=log)

    def run(family, name, switches="1", options=(), is_cached=False, **changes):
        exact = checkpoints.write(tmp_path, family, name, **changes)
        engines = [start(switch, options) for switch in switches]
        results = []
        for switch, status in zip(switches, [engine.wait() for engine in engines], strict=True):
            log = (tmp_path / f"{switch}.log").read_text()
            assert status == 0, log[-6000:]
            assert ("hotgemm took 100% of the weights" in log) == (switch == "1")
            assert "vLLM's kernel cannot run it" not in log
            results.append(torch.load(tmp_path / switch) | {"log": log})

        ours = results[0]
        is_compiled = "eager" not in options and not family.startswith("qwen3_5")
        assert (ours["folded_norms"] > 0) == (is_compiled and not is_cached)
        expected = checkpoints.log_probabilities(exact, checkpoints.TOKENS + ours["tokens"][:-1])
        prefill, decode = expected.tensor_split([len(ours["prefill"])])
        assert checkpoints.distance(ours["prefill"], prefill) < checkpoints.tolerance(name)
        assert checkpoints.distance(ours["decode"], decode) < checkpoints.tolerance(name)
        return results

    return run


@pytest.mark.parametrize(
    ("family", "name"),
    [
        *EVERY_FORMAT,
        *((family, "gptq") for family in ("mistral", "qwen2", "olmoe")),
        *((family, "bf16") for family in ("phi3", "gemma2", "exaone_moe")),
        ("gpt_oss", "mxfp4"),
        *(("qwen3_5_moe_text", name) for name in ("bf16", "gptq", "fp8_block", "fp8_static")),
        *(("qwen3_5_text", name) for name in ("bf16", "fp8")),
    ],
)
def test_log_probabilities_with_and_without_the_plugin(serve, family, name):
    unpadded = {"hidden_size": 256, "intermediate_size": 128} if family == "gpt_oss" else {}
    ours, theirs = serve(family, name, switches="10", **unpadded)
    assert checkpoints.distance(ours["prefill"], theirs["prefill"]) < 1.5 * checkpoints.tolerance(name)


@pytest.mark.parametrize(("family", "name"), [("mistral", "awq"), ("qwen3_moe", "gptq"), ("qwen3_moe", "bf16")])
def test_an_engine_in_fp16(serve, family, name):
    (ours,) = serve(family, name, options=["fp16"])
    assert "dtype=torch.float16" in ours["log"]


@pytest.mark.parametrize(("family", "name"), [("mistral", "bf16"), ("qwen3_moe", "gptq")])
def test_speculative_decoding(serve, family, name):
    (ours,) = serve(family, name, options=["draft"])
    assert ours["log"].count("hotgemm took 100% of the weights") == 2  # the model is its own draft


def test_experts_that_vllm_pads(serve):
    """At these small sizes, vLLM's own kernels are 14% from the exact model, and so are no reference."""
    serve("gpt_oss", "mxfp4")


@pytest.mark.parametrize(
    ("family", "name", "options"),
    [
        *((family, name, []) for family in ("llama", "qwen3_moe") for name in ("bf16", "int8", "fp8", "fp8_block")),
        ("gpt_oss", "bf16", []),
        ("qwen3_5_moe_text", "fp8_block", []),
        ("qwen3_moe", "fp8", ["eager"]),
        ("qwen3_moe", "bf16", ["sleep"]),
    ],
)
def test_vllms_kernels_on_our_weights(serve, family, name, options):
    (ours,) = serve(family, name, options=["vllm_wins", *options])
    left = re.findall(r"hotgemm leaves (a linear layer|experts) .* at 1 to \d+ tokens", ours["log"])
    assert len(left) == ours["log"].count("hotgemm leaves") >= 4
    assert f"a linear layer of {checkpoints.VOCABULARY} x" in ours["log"].rpartition("hotgemm leaves")[2]  # the head
    assert ("experts" in left) == (family != "llama")


def test_a_second_start_keeps_the_choices_and_the_bits(serve):
    (first,) = serve("qwen3_moe", "fp8", options=["vllm_wins"])
    (second,) = serve("qwen3_moe", "fp8", is_cached=True)
    assert first["log"].count("hotgemm leaves") == second["log"].count("hotgemm leaves")
    assert torch.equal(first["decode"], second["decode"])


def test_a_quantized_router(serve):
    serve("qwen3_moe", "fp8_block", quantized_routers=True, num_experts=16)  # the fewest that CUTLASS takes


@pytest.mark.parametrize("option", ["eager", "sleep"])
def test_without_compiling_and_after_sleep(serve, option):
    serve("qwen3_moe", "gptq", options=[option])
