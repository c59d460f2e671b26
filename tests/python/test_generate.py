"""`generate` on an accelerated model, and `hotgemm bench --generate`."""

import functools
import json
import sys
from pathlib import Path

import pytest
import torch
from support import assert_same, error
from tiny_models import DEPTH, FUSED_PRODUCTS, Products, prompt, settings, tiny, transformers

import hotgemm
from hotgemm import _cli
from hotgemm._bench import decoder, generation
from hotgemm._cli import machine
from hotgemm._models import experts, sublayers

STEPS = 4


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    torch.compiler.reset()


class Graphs(list):
    """A backend for `torch.compile` that keeps each graph, and runs it as it is."""

    def __call__(self, graph, inputs):
        self.append(graph)
        return graph

    def __deepcopy__(self, memo):  # `generate` copies its configuration
        return self

    def products(self):
        return [sum("hotgemm" in str(node.target) for node in graph.graph.nodes) for graph in self]


def generated(model, **arguments):
    ids = prompt(model)
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=STEPS,
        do_sample=False,
        return_dict_in_generate=True,
        output_logits=True,
        **arguments,
    )
    return output.sequences, torch.stack(output.logits, dim=1)


def assert_predicts(model, sequences, found, tolerance=0.03):
    """Compares logits and not tokens, which a rounding can change."""
    with torch.no_grad():
        assert error(found, model(sequences[:, :-1]).logits[:, -STEPS:].double()) < tolerance


def compile_config(**arguments):
    config = transformers.CompileConfig(fullgraph=True, **arguments)
    config._compile_all_devices = True
    return config


def test_eagerly(hopper):
    model = tiny(hopper, "qwen3")
    hotgemm.accelerate(model)
    with Products() as products:
        sequences, found = generated(model)
    assert len(products.calls) == STEPS * FUSED_PRODUCTS
    hotgemm.restore(model)
    assert_predicts(model, sequences, found)


@pytest.mark.parametrize(("family", "quantize"), [("llama", None), ("qwen2", "int4"), ("bitnet", "ternary")])
def test_compiled_with_a_static_cache_in_one_graph(family, quantize, hopper):
    model, graphs = tiny(hopper, family), Graphs()
    hotgemm.accelerate(model, quantize=quantize)
    output = generated(model, cache_implementation="static", compile_config=compile_config(backend=graphs, mode=None))
    assert graphs.products() == [FUSED_PRODUCTS]
    assert_predicts(model, *output)


def test_compiled_code_follows_new_weights(hopper):
    model, other = tiny(hopper), tiny(hopper)
    hotgemm.accelerate(model)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    with torch.no_grad():
        compiled(prompt(model), use_cache=False)
        model.load_state_dict(other.state_dict(), assign=True)
        assert error(compiled(prompt(model), use_cache=False).logits, other(prompt(model)).logits.double()) < 0.03


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_compiled_cuda_graphs_would_copy_no_weight(quantize, hopper):
    from torch._dynamo.backends.common import aot_autograd

    copied = []

    def compiler(graph, inputs):
        static = torch._guards.TracingContext.get().fw_metadata.static_input_indices
        copied.extend(each.dtype for index, each in enumerate(inputs) if index not in static)
        return graph

    model = tiny(hopper, "qwen2_moe", num_hidden_layers=1)  # it has biases, an MLP, a router and experts
    hotgemm.accelerate(model, quantize=quantize)
    with torch.no_grad():
        torch.compile(model, fullgraph=True, backend=aot_autograd(fw_compiler=compiler))(prompt(model), use_cache=False)
    assert copied == [torch.long]


@pytest.mark.parametrize(("family", "quantize"), [("llama", None), ("qwen3_moe", None), ("gpt_oss", "mxfp4")])
def test_under_inductor_and_its_cuda_graphs(family, quantize, gpu, hopper):
    torch.compiler.reset()
    model = tiny(hopper, family, num_hidden_layers=1)
    hotgemm.accelerate(model, quantize=quantize)
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    assert_predicts(model, *generated(model, cache_implementation="static", compile_config=compile_config()))
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips


@pytest.mark.parametrize(
    ("family", "is_accelerated", "whole_graph", "products"),
    [
        ("llama", False, False, [0, 0, 0]),
        ("qwen3", True, False, [0, 4 * DEPTH, 1]),
        ("mistral", True, True, [4 * 2 * DEPTH + 1]),
    ],
)
def test_the_benchmarks_step_is_the_models_own(family, is_accelerated, whole_graph, products, hopper, monkeypatch):
    monkeypatch.setattr(decoder, "_MOST_LAYERS_IN_A_BLOCK", DEPTH)
    model, graphs = tiny(hopper, family, num_hidden_layers=2 * DEPTH), Graphs()
    if is_accelerated:
        hotgemm.accelerate(model)
    stepper, runs = decoder.Decoder(model, whole_graph=whole_graph, backend=graphs), []
    for _ in range(2):
        with torch.no_grad():
            stepper.prefill(prompt(model, batch=1))
            runs.append(torch.cat([stepper.step() for _ in range(STEPS)], dim=1))
    assert graphs.products() == products
    assert_same(runs[0], runs[1])
    assert_predicts(model, torch.cat([prompt(model, batch=1), runs[0].argmax(-1)], dim=1), runs[0], tolerance=0.05)


@pytest.fixture
def bench(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["hotgemm", "bench", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            _cli.main()
        return ended.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def config_file(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(settings(num_hidden_layers=1)), encoding="utf-8-sig")
    return tmp_path / "config.json"


def test_the_command_compares_every_contender(bench, config_file, hopper, monkeypatch):
    graphs = Graphs()
    monkeypatch.setattr(generation, "Decoder", functools.partial(decoder.Decoder, backend=graphs))
    monkeypatch.setattr(generation, "NEW_TOKENS", 2)
    if hopper == "cpu":
        monkeypatch.setattr(generation, "_DEVICE", "cpu")
        monkeypatch.setattr(generation, "_captured", replayed_by_calling)
        monkeypatch.setattr(machine, "describe", lambda: {"hotgemm": "", "torch": "", "gpu": "none"})
        for name in ("synchronize", "reset_peak_memory_stats", "max_memory_allocated"):
            monkeypatch.setattr(torch.cuda, name, lambda: 0)
    status, out, err = bench("--model", config_file, "--generate", "--format", "int4,int8", "--json")
    assert status == 0, err
    theirs, dense, int4, int8 = json.loads(out)["results"]
    assert [each["format"] for each in (theirs, dense, int4, int8)] == [None, None, "int4", "int8"]
    assert (theirs["contender"], theirs["speedup"], theirs["product_difference"]) == ("transformers", 1, 0)
    assert dense["speedup"] == pytest.approx(dense["tokens_per_second"] / theirs["tokens_per_second"])
    assert all(each["logit_difference"] < 0.02 for each in (theirs, dense, int4))
    assert int4["product_difference"] < int8["product_difference"] < 0.02  # int8 rounds x too
    assert "hotgemm int4" in err
    assert graphs.products() == [0, 0, 0, 4, 1, 4, 4]  # no contender ran a piece that was compiled for another


@pytest.fixture
def measured(config_file, hopper, monkeypatch):
    """Runs each contender for one step, and gives the results and the compiled graphs."""

    def first_step(stepper, ids):
        stepper.prefill(ids)
        return stepper.step().float().cpu()

    def run_once(stepper, _, trials):
        return torch.cat([first_step(stepper, each) for each in trials[:2].split(1)]), 1.0, 0

    def measure(values, *formats):
        config_file.write_text(json.dumps(values))
        return list(generation.measure(generation.Source(config_file, None), formats, whole_graph=False)), graphs

    graphs = Graphs()
    monkeypatch.setattr(generation, "Decoder", functools.partial(decoder.Decoder, backend=graphs))
    monkeypatch.setattr(generation, "_DEVICE", hopper)
    monkeypatch.setattr(generation, "_time", run_once)
    return measure


def test_contenders_of_another_family_are_each_compiled(measured):
    results, graphs = measured(settings("phi3", num_hidden_layers=1))
    assert graphs.products() == [0, 5]
    assert not any(result.is_wrong for result in results)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_blocks_of_layers_with_experts_share_their_code(family, measured):
    results, graphs = measured(settings(family, num_hidden_layers=4), "int4")
    assert len(graphs) == 3 + 2 + 1  # the embedding is the same for all, and the head for both of hotgemm's
    assert all(result.logit_difference < 0.05 and not result.is_wrong for result in results)


@pytest.mark.parametrize(
    ("family", "module", "function"), [("llama", sublayers, "linear"), ("mixtral", experts, "experts")]
)
def test_a_wrong_kernel_for_quantized_weights_fails(family, module, function, measured, monkeypatch):
    right = getattr(module, function)

    def wrong(x, weight, *arguments, **keywords):
        return right(x.flip(-1) if isinstance(weight, hotgemm.QuantizedWeight) else x, weight, *arguments, **keywords)

    monkeypatch.setattr(module, function, wrong)
    results, _ = measured(settings(family, num_hidden_layers=1), "int4")
    assert [result.is_wrong for result in results] == [False, False, True]


def replayed_by_calling(step):
    logits = step()
    return lambda: logits.copy_(step()), logits


def test_a_folders_weights_are_used_and_the_default_is_llama(tmp_path):
    model = tiny("cpu", dtype=torch.float16)
    model.save_pretrained(tmp_path)
    assert_same(generation.Source(tmp_path, None).make("cpu").state_dict(), model.state_dict())
    assert generation.Source(None, None).make("meta").num_parameters() == 8_030_261_248


@pytest.mark.parametrize(
    ("name", "size", "skipped"),
    [("Qwen/Qwen3-30B-A3B", 30_532_122_624, []), ("GPT-OSS-20B", 20_914_757_184, ["model.layers.*.self_attn"])],
)
def test_models_that_are_known_by_name(name, size, skipped):
    source = generation.Source(Path(name), None)
    model = source.make("meta")
    assert (model.num_parameters(), source.skipped(model)) == (size, skipped)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("--generate --m 4", "takes no --m"),
        ("--generate --dtype fp32", "bf16 or fp16"),
        ("--generate --format int3", "int3"),
        ("--generate 4096x4096", "folder or config.json"),
        ("--generate one two", "one model"),
        ("--whole-graph", "goes with --generate"),
    ],
)
def test_the_command_refuses(arguments, complaint, bench):
    status, _, err = bench(*arguments.split())
    assert status == 2
    assert complaint in err


def test_the_command_names_what_it_lacks(bench, config_file, monkeypatch):
    monkeypatch.setattr(machine, "_driver_cuda_version", lambda: None)
    assert bench("--generate", config_file)[::2] == (
        1,
        "hotgemm: --generate needs a GPU, but no NVIDIA driver was found\n",
    )
    config_file.write_text('{"hidden_size": 64}')
    assert "model_type must name a causal language model" in bench("--generate", config_file)[2]
