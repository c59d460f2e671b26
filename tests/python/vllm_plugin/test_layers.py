"""The plugin inside vLLM's own models, loaders and layers. No engine is started: test_engine.py does that."""

import re
from collections import Counter

import pytest
import torch
import vllm_checkpoints as checkpoints
import vllm_race
from ranks import on_each_rank
from support import Operators, error
from torch._dynamo.utils import counters
from vllm_worker import Worker

import hotgemm

ALL_TAKEN = "hotgemm took 100% of the weights"
THEIR_PRODUCTS = {"aten::mm", "aten::addmm", "aten::linear"}
VIEW = re.compile(r"getitem|aten\.(view|reshape|split)\.")


@pytest.fixture
def load(hopper, tmp_path, monkeypatch):
    """Writes a checkpoint and loads it. The worker's `exact` is the model that the checkpoint stands for."""
    vllm_race.script(monkeypatch)  # vLLM's kernels never win

    def run(family, name, changes=(), **arguments):
        exact = checkpoints.write(tmp_path, family, name, **dict(changes))
        worker = Worker(tmp_path, **arguments)
        worker.exact = exact
        return worker

    return run


def assert_right(found, exact, name):
    assert checkpoints.distance(found, checkpoints.log_probabilities(exact)) < checkpoints.tolerance(name)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        *((family, name) for name in checkpoints.FORMATS for family in ("qwen3_moe", "qwen3_5_moe_text")),
        *(("qwen3_5_text", name) for name in ("bf16", "awq", "fp8_block")),
        *(("llama", name) for name in ("gptq", "fp8_static", "nvfp4")),
        ("mistral", "gptq"),
        ("qwen2", "awq"),
        ("olmoe", "gptq"),
        ("qwen2_moe", "fp8_block"),
        ("hunyuan_v1_moe", "bf16"),
        ("gpt_oss", "bf16"),
        ("gpt_oss", "mxfp4"),
    ],
)
def test_every_format_is_taken_and_gives_the_exact_models_tokens(load, family, name, tmp_path):
    worker = load(family, name)
    assert len(worker.log) == 1
    assert worker.log[0].startswith(ALL_TAKEN)
    assert "Left" not in worker.log[0]
    with Operators() as operators:
        found = worker.log_probabilities()
    assert_right(found, worker.exact, name)
    assert not THEIR_PRODUCTS & set(operators.names)
    held = {each.data_ptr(): each.nbytes for each in worker.model.parameters()}
    assert sum(held.values()) < 1.15 * (tmp_path / "model.safetensors").stat().st_size


@pytest.mark.parametrize(
    ("family", "name", "norms"),
    [
        ("llama", "gptq", 1),
        ("mistral", "gptq", 1),
        ("phi3", "bf16", 1),
        ("qwen3_moe", "fp8_block", 5),  # with those of q and k
        ("exaone_moe", "bf16", 5),
        ("olmoe", "gptq", 5),
    ],
)
def test_the_graph_pass_leaves_only_attention_between_the_products(load, family, name, norms):
    worker = load(family, name)
    body, graphs = worker.compiled(worker.model.forward)
    assert_right(worker.log_probabilities(body), worker.exact, name)
    (graph,) = graphs
    calls = [node for node in graph.nodes if node.op == "call_function"]
    names = [str(node.target).removesuffix(".default") for node in calls]
    assert Counter(name for name in names if "norm" in name) == {"vllm_ir.rms_norm": norms}

    def is_ours(node):
        return "hotgemm" in str(node.target)

    def feeds_ours(node):
        return any(is_ours(user) or (VIEW.search(str(user.target)) and feeds_ours(user)) for user in node.users)

    ends = [node for node in calls if is_ours(node) and not feeds_ours(node)]
    assert len(ends) == 3


@pytest.mark.parametrize("family", ["llama", "olmoe", "qwen3_moe"])
def test_the_graph_pass_in_vllms_own_compiler(load, family, monkeypatch):
    monkeypatch.setenv("VLLM_DISABLE_COMPILE_CACHE", "1")
    torch.compiler.reset()
    counters.clear()
    settings = {"mode": 3, "custom_ops": ["none"], "cudagraph_mode": "NONE", "compile_sizes": []}
    worker = load(family, "gptq", compilation_config=settings)
    assert_right(worker.log_probabilities(), worker.exact, "gptq")
    assert counters["hotgemm"]["folded_norms"] == 4


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_a_model_that_vllm_never_compiles_has_no_activation_between_its_products(load, family):
    worker = load(family, "gptq")
    for layer in worker.model.model.layers:
        mlp = getattr(layer.mlp, "shared_expert", layer.mlp)
        x = torch.ones(3, 256, dtype=torch.bfloat16, device=layer.input_layernorm.weight.device)
        with torch.inference_mode(), Operators() as operators:
            mlp(x)
        assert operators.names[:2] == ["hotgemm::quantized_linear"] * 2


def test_the_graph_pass_takes_an_mlp_that_has_its_activation_already(load):
    worker = load("qwen3_moe", "fp8", {"mlp_only_layers": [0]})
    body, graphs = worker.compiled(worker.model.forward)
    assert_right(worker.log_probabilities(body), worker.exact, "fp8")
    calls = Counter(str(node.target) for node in graphs[0].nodes)
    assert (calls["hotgemm.quantized_linear.default"], calls["vllm_ir.rms_norm.default"]) == (6, 5)


@pytest.mark.parametrize("name", ["fp8_block", "fp8_static"])
def test_a_quantized_router_joins_the_chain(load, name):
    worker = load("qwen3_moe", name, {"quantized_routers": True})
    assert worker.log == [f"{ALL_TAKEN}, in 9 of 9 layers."]
    body, graphs = worker.compiled(worker.model.forward)
    assert_right(worker.log_probabilities(body), worker.exact, name)
    calls = Counter(str(node.target) for node in graphs[0].nodes)
    assert (calls["hotgemm_vllm.route.default"], calls["hotgemm.quantized_linear.default"]) == (2, 6)


def test_a_router_with_a_bias_and_no_groups(load):
    worker = load("exaone_moe", "bf16", {"n_group": 1, "topk_group": 1, "norm_topk_prob": False})
    assert type(worker.model.model.layers[0].mlp.experts.router).__name__ == "FusedTopKBiasRouter"
    with Operators() as operators:
        assert_right(worker.log_probabilities(), worker.exact, "bf16")
    assert "hotgemm_vllm::route" in operators.names


@torch.inference_mode()
def test_tokens_that_pad_a_batch_read_no_expert(load, hopper):
    from vllm.forward_context import get_forward_context, set_forward_context

    worker = load("qwen3_moe", "bf16")
    block, x = worker.model.model.layers[0].mlp, torch.randn(4, 256, dtype=torch.bfloat16, device=hopper)
    with set_forward_context(None, worker.config):
        whole = block(x)
        get_forward_context().is_padding = torch.tensor([False, False, False, True], device=hopper)
        padded = block(x)
    assert torch.equal(padded[:3], whole[:3])
    assert whole[3].any()
    assert not padded[3].any()


def test_an_update_in_the_format_of_vllms_kernels_is_refused(load):
    from vllm.model_executor.model_loader.reload.inplace import reload_weights

    worker = load("llama", "fp8")
    update = [("model.layers.0.mlp.down_proj.weight", torch.zeros(512, 256, dtype=torch.float8_e4m3fn))]
    with pytest.raises(RuntimeError, match="size"):
        reload_weights(worker.config, worker.model, update, None, False)
    assert_right(worker.log_probabilities(), worker.exact, "fp8")


def test_the_graph_pass_is_set_before_the_model_copies_its_compilers_settings(load, monkeypatch):
    from vllm.model_executor.model_loader import BaseModelLoader

    def stop(loader, config, *rest):
        raise InterruptedError(config.compilation_config.inductor_compile_config.get("post_grad_custom_post_pass"))

    monkeypatch.setattr(BaseModelLoader, "create_model", stop)
    with pytest.raises(InterruptedError, match="FusionPass"):
        load("llama", "bf16", compilation_config={"mode": 3})


class TestFolding:
    @pytest.fixture
    def folded(self, load):
        """Checks a function of `[1, T, 256]` and of a layer against itself, and gives the operators that remain."""
        worker = load("gemma2", "bf16")

        @torch.inference_mode()
        def run(function):
            layer = worker.model.model.layers[0]
            x = torch.randn(1, 5, 256, dtype=torch.bfloat16, device=layer.input_layernorm.weight.device)
            torch._dynamo.mark_dynamic(x, 1)
            compiled, graphs = worker.compiled(function)
            assert error(compiled(x, layer), function(x, layer).double()) < 0.02
            names = (str(node.target).split(".") for node in graphs[0].nodes if node.op == "call_function")
            return Counter(name[1] for name in names if len(name) > 1)

        run.worker = worker
        return run

    def test_through_reshapes_with_geglu_and_a_gain_in_fp32(self, folded):
        left = folded(lambda x, layer: x + layer.mlp(layer.input_layernorm(x)))
        assert left == {"linear": 2, "convert_element_type": 1, "add": 1}  # Gemma's 1 + gain
        assert_right(folded.worker.log_probabilities(), folded.worker.exact, "bf16")

    @pytest.mark.parametrize(("tokens", "norms"), [((-1, 256), 0), ((-1, 2, 128), 1)])
    def test_a_norm_through_a_reshape_only_of_whole_rows(self, folded, tokens, norms):
        def function(x, layer):
            normed = layer.input_layernorm(x).view(tokens)
            weight = layer.mlp.gate_up_proj.weight[:, : tokens[-1]]
            return hotgemm.linear(normed, weight)

        left = folded(function)
        assert (left["linear"], left["rms_norm"]) == (1, norms)

    @pytest.mark.parametrize(
        "name", ["norm read twice", "result read twice", "gate read twice", "halves swapped", "broadcast", "alpha"]
    )
    def test_what_only_looks_alike_keeps_its_value(self, folded, name):
        def function(x, layer):
            normed = layer.input_layernorm(x)
            both = layer.mlp.gate_up_proj(normed)[0]
            gate, up = both[..., :512], both[..., 512:]
            gate, up = (up, gate) if name == "halves swapped" else (gate, up)
            y = layer.mlp.down_proj(torch.nn.functional.silu(gate) * up)[0]
            total = torch.add(y, x[:, :1] if name == "broadcast" else x, alpha=3 if name == "alpha" else 1)
            return total * {"norm read twice": normed, "result read twice": y, "gate read twice": gate[..., :256]}.get(
                name, 2
            )

        assert folded(function)["linear"] == 2


@pytest.mark.parametrize(("family", "name"), [("qwen3_moe", "gptq"), ("llama", "bf16")])
def test_new_weights_go_where_the_old_ones_were(load, family, name, tmp_path):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.reload.inplace import reload_weights

    worker = load(family, name)
    places = {key: each.data_ptr() for key, each in worker.model.named_parameters()}
    for parameter in worker.model.parameters():
        parameter.data.zero_()  # as the deeper sleep discards them
    exact = checkpoints.write(tmp_path / "new", family, name, seed=1)
    with set_current_vllm_config(worker.config):
        reload_weights(worker.config, worker.model, None, str(tmp_path / "new"), True)
    assert_right(worker.log_probabilities(), exact, name)
    assert {key: each.data_ptr() for key, each in worker.model.named_parameters()} == places


class TestWhatIsLeft:
    @pytest.mark.parametrize(
        ("arguments", "line"),
        [
            ({"enable_lora": True}, "hotgemm takes nothing: LoRA is enabled."),
            ({"cpu_offload_gb": 1}, "hotgemm takes nothing: weights are offloaded."),
        ],
    )
    def test_the_whole_model(self, load, arguments, line):
        worker = load("llama", "bf16", **arguments)
        with Operators() as operators:
            found = worker.log_probabilities()
        assert (worker.log, operators.flags) == ([line], [])
        assert_right(found, worker.exact, "bf16")

    def test_a_model_with_kernels_of_its_own(self, load, monkeypatch):
        from vllm.model_executor.layers.layernorm import RMSNorm

        monkeypatch.setattr(RMSNorm, "__module__", "vllm.models.deepseek_v4.nvidia.model")
        assert load("qwen3_moe", "bf16").log[0].startswith("hotgemm takes nothing: this model has kernels of its own")

    def test_under_batch_invariance(self, load, monkeypatch):
        monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
        assert load("llama", "bf16").log[0].startswith("hotgemm takes nothing: VLLM_BATCH_INVARIANT")

    def test_a_layer_with_an_unknown_method(self, load, monkeypatch):
        from vllm.model_executor.layers import linear

        class Other(linear.UnquantizedLinearMethod):
            pass

        def build(layer, *arguments, **keywords):
            theirs(layer, *arguments, **keywords)
            layer.quant_method = Other()

        theirs = linear.RowParallelLinear.__init__
        monkeypatch.setattr(linear.RowParallelLinear, "__init__", build)
        worker = load("llama", "bf16")
        # Of 22 x 2**16 weights, o and down have 6.
        assert worker.log == [
            "hotgemm took 72% of the weights, in 5 of 9 layers. Left to vLLM: 4 (unknown scheme Other)."
        ]
        assert_right(worker.log_probabilities(), worker.exact, "bf16")


def test_the_compile_cache_key_tells_the_options_and_what_was_taken(load):
    from vllm import envs

    load("llama", "bf16")
    keys = [envs.compile_factors()]
    with hotgemm.options(portable=True):
        keys.append(envs.compile_factors())
    load("llama", "fp8")
    keys.append(envs.compile_factors())
    assert hotgemm.__version__ in keys[0]["HOTGEMM_VLLM"]
    assert len(set(map(str, keys))) == 3


def test_our_variables_reach_rays_workers(load):
    from vllm.ray.ray_env import get_env_vars_to_copy

    load("llama", "bf16")
    names = {"VLLM", "BATCH_INVARIANT", "PORTABLE", "SM_LIMIT"}
    assert get_env_vars_to_copy() >= {f"HOTGEMM_{name}" for name in names}


SHARDED = [
    ("llama", "awq", False),
    ("qwen3_moe", "gptq", False),
    ("qwen3_moe", "fp8_block", False),
    ("qwen3_moe", "w4a16_zeros", True),
    ("exaone_moe", "bf16", True),
    ("mistral", "fp8", False),
    ("olmoe", "gptq", True),
    ("qwen2_moe", "bf16", False),
    ("gpt_oss", "mxfp4", False),
    ("qwen3_5_moe_text", "gptq", False),
    ("qwen3_5_moe_text", "fp8_block", True),
]


def run_rank(rank, folder, expected):
    vllm_race.script(pytest.MonkeyPatch())
    for index, (_, name, by_expert) in enumerate(SHARDED):
        worker = Worker(folder / str(index), rank, tensor_parallel_size=2, enable_expert_parallel=by_expert)
        assert worker.log[0].startswith(ALL_TAKEN)
        maps = [each.expert_map for each in worker.model.modules() if hasattr(each, "expert_map")]
        assert any(each is not None for each in maps) == by_expert
        assert checkpoints.distance(worker.log_probabilities(), expected[index]) < checkpoints.tolerance(name)


def test_tensor_parallel_shards_and_expert_maps_on_two_ranks(hopper, tmp_path):
    if hopper != "cpu":
        pytest.skip("two ranks run on the twin")
    models = [checkpoints.write(tmp_path / str(index), *case[:2]) for index, case in enumerate(SHARDED)]
    on_each_rank(run_rank, tmp_path, [checkpoints.log_probabilities(each) for each in models])
