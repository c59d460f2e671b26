"""A program written against version 0.1.1: each function, argument, variable and flag, spelled as it was then."""

import json
import os
import runpy
import subprocess
import sys
from importlib.metadata import entry_points
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, error, reference, whole

import hotgemm

LLAMA = Path(__file__).parents[1] / "released" / "0.1.1" / "stored" / "llama"
PLAN_KEYS = {
    *("kernel", "family", "tile", "split", "share", "blocks", "threads", "cluster", "stages", "shared_bytes"),
    *("packs", "scratch_bytes", "predicted_us", "card", "plan", "why"),
}
ACTIVATIONS = {
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda y: F.gelu(y, approximate="tanh"),
    "swiglu": lambda y: F.silu(y[:, :4]) * y[:, 4:],
    "geglu": lambda y: F.gelu(y[:, :4], approximate="tanh") * y[:, 4:],
    "relu2_glu": lambda y: F.relu(y[:, :4]) ** 2 * y[:, 4:],
}

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU this command takes long to measure")


@pytest.fixture
def operands(kernels):
    return whole(3, 64, device=kernels), whole(8, 64, device=kernels), whole(8, device=kernels)


def test_linear(operands):
    x, weight, bias = operands
    assert_same(hotgemm.linear(x, weight), reference(x, weight))
    assert_same(hotgemm.linear(x, weight, bias), reference(x, weight, bias))
    out, residual = torch.empty(3, 8, device=x.device), whole(3, 8, device=x.device)
    fused = {"rms_norm": (x[0], 0.5), "activation": "relu", "residual": residual, "constant_weight": True}
    assert hotgemm.linear(x=x, weight=weight, bias=bias, out=out, out_dtype=torch.float32, **fused) is out
    normed = F.rms_norm(x.double(), [64], x[0].double(), 0.5)
    assert error(out, reference(normed, weight, bias).relu() + residual) < 0.003
    plan = hotgemm.explain(x=x, weight=weight, bias=bias, out=out, out_dtype=torch.float32, card="H200", **fused)
    assert plan.keys() >= PLAN_KEYS
    assert "H200" in plan["card"]


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(name, operands):
    x, weight, _ = operands
    found = hotgemm.linear(x / 32, weight, activation=name, out_dtype=torch.float32)
    assert error(found, ACTIVATIONS[name](reference(x.double() / 32, weight))) < 2e-5


def test_matmul(operands):
    a, b, _ = operands
    assert_same(hotgemm.matmul(a, b.T), reference(a, b))
    out = torch.ones(3, 8, device=a.device)
    assert hotgemm.matmul(a=a, b=b.T, out=out, out_dtype=torch.float32, alpha=2.0, beta=-3.0) is out
    assert_same(out, 2 * reference(a, b, dtype=torch.float32) - 3)


def test_compat(operands):
    a, weight, _ = operands
    b, product, c = weight.T, reference(a, weight), a.new_empty(3, 8)
    assert_same(hotgemm.compat.run(a, weight), product)
    assert_same(hotgemm.compat.run(A=a, B=weight), product)
    assert_same(hotgemm.compat.matmul(a.char(), b.char()), product)
    assert_same(hotgemm.compat.matmul(a=a, b=b), product)
    for call, positional, divisor in [
        (hotgemm.compat.gemm_lowbit, {}, 1),
        (hotgemm.compat.gemm_lowbit, {"w_scale": 2.0, "x_scale": 4.0}, 8),
        (hotgemm.compat.gemm_lowbit_cuda, {"M": 3, "N": 8, "K": 64}, 1),
    ]:
        call(a, b, c.zero_(), *positional.values())
        assert_same(c, product / divisor)
        call(a=a, b=b, c=c.zero_(), **positional)
        assert_same(c, product / divisor)


def test_options_and_their_variables():
    x = torch.empty(4096, 4096, dtype=torch.float16, device="meta")
    with hotgemm.options(batch_invariant=True, sm_limit=2, portable=True):
        plan = hotgemm.explain(x, x, None, card="H100")
    assert plan["family"] == "portable"
    assert "for every M" in plan["why"]
    with hotgemm.options(sm_limit=2):
        assert hotgemm.explain(x, x, card="H100")["blocks"] <= 2

    variables = {"HOTGEMM_BATCH_INVARIANT": "1", "HOTGEMM_SM_LIMIT": "2", "HOTGEMM_PORTABLE": "1"}
    command = [sys.executable, "-m", "hotgemm", "explain", "4096x4096x4096", "--card", "H100", "--json"]
    assert json.loads(subprocess.check_output(command, env=os.environ | variables)) == plan


def test_the_variable_for_vllm(monkeypatch):
    (plugin,) = set(entry_points(group="vllm.general_plugins", name="hotgemm"))
    monkeypatch.setitem(sys.modules, "vllm", None)
    monkeypatch.setenv("HOTGEMM_VLLM", "0")
    plugin.load()()
    monkeypatch.setenv("HOTGEMM_VLLM", "1")
    with pytest.raises(ImportError, match="vllm"):
        plugin.load()()


@pytest.mark.parametrize("name", ["int4", "ternary", "int8", "fp8", "fp8_block"])
def test_quantized_weights(name, operands):
    x, matrix, bias = operands
    weight = hotgemm.quantize(matrix.sign(), name)
    assert (weight.format, weight.shape, weight.dtype, weight.device) == (name, (8, 64), x.dtype, x.device)
    assert weight.nbytes >= weight.state_dict()["codes"].nbytes
    assert error(weight.dequantize(), matrix.sign().double()) < 0.1
    exact = weight.dequantize(dtype=torch.float64)
    assert error(hotgemm.linear(x, weight, bias), reference(x.double(), exact, bias)) < 0.05
    assert hotgemm.explain(x, weight, card="H100").keys() >= PLAN_KEYS
    again = hotgemm.QuantizedWeight(state_dict=weight.cpu().state_dict()).to(x.device, torch.bfloat16)
    assert again.dtype is torch.bfloat16
    assert_same(again.dequantize(torch.float64), exact)


def test_group_sizes():
    matrix = torch.randn(2, 256)
    assert hotgemm.quantize(matrix, "int4").group_size == 128
    for given, kept in {32: 32, 64: 64, 128: 128, None: None, -1: None, 256: None}.items():
        assert hotgemm.quantize(weight=matrix, format="int4", group_size=given).group_size == kept


def test_a_weight_moves_to_the_gpu(gpu):
    weight = hotgemm.quantize(torch.randn(8, 64), "int8")
    for moved in (weight.cuda(), weight.cuda(device=0)):
        assert_same(moved.dequantize(), weight.dequantize().to(gpu))


@torch.no_grad()
def test_accelerate_and_restore(hopper):
    model = torch.nn.Sequential(torch.nn.Linear(64, 8, device=hopper, dtype=torch.float16))
    x = whole(3, 64, device=hopper)
    exact = reference(x.double(), model[0].weight, model[0].bias)
    report = hotgemm.accelerate(model)
    assert (list(report.changed), report.left) == (["0"], {})
    assert error(model(x), exact) < 0.001
    assert list(hotgemm.restore(model=model).changed) == ["0"]
    assert type(model[0]) is torch.nn.Linear
    hotgemm.accelerate(model=model, quantize="int8")
    assert isinstance(model[0].weight, hotgemm.QuantizedWeight)
    assert error(model(x), exact) < 0.03


def test_from_pretrained_and_load_checkpoint(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 16}
    dense = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=2))
    dense.save_pretrained(tmp_path / "dense")
    model = hotgemm.from_pretrained(name_or_path=str(tmp_path / "dense"), quantize="int8", dtype=torch.bfloat16)
    assert model.dtype is torch.bfloat16
    model.save_pretrained(tmp_path / "int8")
    key = "model.layers.0.mlp.up_proj.weight"
    for tensors in (
        hotgemm.load_checkpoint(tmp_path / "int8", "cpu"),
        hotgemm.load_checkpoint(path=str(tmp_path / "int8"), device="cpu"),
    ):
        assert tensors[key].format == "int8"
        assert error(tensors[key].dequantize(), dense.state_dict()[key].double()) < 0.01


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs `python -m hotgemm` in this process and in an empty folder, and gives what it printed."""

    def run(line, *paths, status=0):
        monkeypatch.setattr(sys, "argv", ["hotgemm", *line.split(), *map(str, paths)])
        with pytest.raises(SystemExit) as ended:
            runpy.run_module("hotgemm", run_name="__main__")
        out, err = capsys.readouterr()
        assert ended.value.code == status, err
        return err if status else out

    monkeypatch.chdir(tmp_path)
    return run


def test_info(command):
    facts = json.loads(command("info --json"))
    assert facts["hotgemm"] == hotgemm.__version__
    assert facts.keys() >= {"built_with_cuda", "architectures", "kernels", "plans_for", "python", "torch", "gpu"}
    assert hotgemm.__version__ in command("info")
    assert "export-solution" in command("-h") == command("--help")


def test_explain(command):
    plan = json.loads(command("explain 16 4k 14,336 --card H200 --dtype bf16 --layout nt --format int4 --json"))
    assert plan.keys() >= PLAN_KEYS
    assert "int4bf16" in plan["kernel"]
    assert "H200" in plan["card"]
    assert "tf32" in command("explain 4096 4096 4096 --dtype tf32 --layout tn")
    assert "only one" in command("explain 1 64 64 --ptx --sass", status=2)  # test_cli.py runs the slow disassembler


@without_gpu
def test_bench(command):
    def cases(line, *keys):
        return {tuple(case[key] for key in keys) for case in json.loads(command(f"bench --json {line}"))["plans"]}

    assert cases("32x64 --m 1,2 -m 3 -M 4", "m", "n", "k") == {(m, 32, 64) for m in (1, 2, 3, 4)}
    assert cases("2x32x64 --dtype bf16,fp32 --protocol cold", "dtype") == {("bf16",), ("fp32",)}
    assert cases("2x32x64 --layout all --protocol chain", "layout") == {("nt",), ("nn",), ("tn",), ("tt",)}
    assert cases("2x32x64 --format dense,fp8 --plot speed.svg", "format") == {(None,), ("fp8",)}
    assert "96x32" in command("bench --m 1 --model", LLAMA)
    assert "96x32" in command("bench --m 1", LLAMA / "config.json")


@without_gpu
def test_bench_of_a_whole_model(command):
    assert "needs a GPU" in command("bench --generate --whole-graph --format int4 --dtype bf16 --json", status=1)


def test_export_solution(command):
    shapes = {"A": ["M", "K"], "B": ["N", "K"], "C": ["M", "N"]}
    a, b, c = ({name: {"shape": shape, "dtype": "float16"}} for name, shape in shapes.items())
    axes = {"M": {"type": "var"}, "N": {"type": "const", "value": 32}, "K": {"type": "const", "value": 64}}
    definition = {"name": "small", "op_type": "gemm", "axes": axes, "inputs": a | b, "outputs": c}
    Path("small.json").write_text(json.dumps(definition | {"reference": "def run(A, B):\n    return A @ B.T"}))
    printed = json.loads(command("export-solution small.json --python --author someone"))
    assert (printed["definition"], printed["author"]) == ("small", "someone")
    for flag, file in (("--output", "long.json"), ("-o", "short.json")):
        command(f"export-solution small.json --python --author someone {flag} {file}")
        assert json.loads(Path(file).read_text()) == printed
