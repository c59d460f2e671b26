"""The `hotgemm` command, and the refusals of the script that sets it up."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import hotgemm
from hotgemm import _cli
from hotgemm._bench import measure
from hotgemm._cli import disassembly, machine
from hotgemm._ops import capi


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["hotgemm", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            _cli.main()
        out, err = capsys.readouterr()
        return SimpleNamespace(status=ended.value.code, out=out, err=err)

    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    return run


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(machine, "_driver_cuda_version", lambda: None)


@pytest.fixture
def made_up_times(monkeypatch):
    """A GPU on which hotgemm wins at M = 1, loses at M = 2, fails at M = 3 and is interrupted at M = 4."""

    def pretend(run, case, protocols):
        if case.m > 2:
            raise RuntimeError("CUDA error: launch failure") if case.m == 3 else KeyboardInterrupt
        times = {"hotgemm": 40.0, "PyTorch": 80.0, "cuBLASLt": 50.0 if case.m == 1 else 32.0}
        run.results += [measure.Result(case, protocol, times) for protocol in protocols]

    monkeypatch.setattr(machine, "why_no_gpu", lambda: None)
    monkeypatch.setattr(machine, "_gpu", lambda: "a made-up card")
    monkeypatch.setattr(measure.Run, "measure", pretend)


def test_info_as_a_module_outside_the_checkout(tmp_path):
    info = json.loads(subprocess.check_output([sys.executable, "-m", "hotgemm", "info", "--json"], cwd=tmp_path))
    assert (info["hotgemm"], info["torch"]) == (hotgemm.__version__, torch.__version__)
    assert "90a" in str(info["architectures"])
    assert (info["gpu"] is not None) == torch.cuda.is_available()


def test_info_names_the_driver_that_is_needed(command, monkeypatch):
    monkeypatch.setattr(machine, "_driver_cuda_version", lambda: 12040)
    assert "supports CUDA 12.4, and CUDA 13 needs driver 580" in " ".join(command("info").out.split())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("bench 4096", "4096x14336 (NxK)"),
        ("bench --m 1 16", "--m 1,16,256"),
        ("bench 4096x0", "4096x0"),
        ("bench --m 0", "positive"),
        ("bench nowhere/config.json", "nowhere/config.json is neither"),
        ("bench --dtype fp64", "fp16, bf16"),
        ("bench --layout row", "nt, nn"),
        ("bench --format nf4", "int4, ternary"),
        ("bench --format int4 --dtype tf32", "int4 takes fp16 or bf16"),
        ("bench --protocol warm", "cold or chain"),
        ("bench --plot config.json", ".png"),
        ("bench --plot nowhere/plot.png", "nowhere does not exist"),
        ("bench --experts 8x2x128", "four sizes"),
        ("bench --experts 8x9x128x64", "cannot choose 9 of 8"),
        ("bench --experts 8x2x128x64 --dtype tf32", "experts take fp16 or bf16"),
        ("bench --experts 8x2x128x64 --routing random", "uniform, skewed"),
        ("bench --routing skewed", "goes with --experts"),
        ("explain 16 4096 --experts 8x2x128x64", "tokens alone"),
        ("explain 16 --experts 2048x2x128x64", "1024"),
        ("explain 16 4096", "three sizes"),
        ("explain 16 4096 4096 --card abacus", "abacus"),
        ("explain 16 4096 4096 --ptx --sass", "only one"),
    ],
)
def test_a_wrong_argument_gets_its_cause_and_no_output(command, arguments, cause):
    ran = command(*arguments.split())
    assert (ran.status, ran.out) == (2, "")
    assert cause in ran.err


@pytest.mark.usefixtures("no_gpu")
class TestWithoutGpu:
    def test_bench_says_so_and_shows_plans(self, command, tmp_path):
        ran = command("bench", "--plot", tmp_path / "plot.png")
        assert ran.status == 0
        assert "No GPU, so nothing is timed: no NVIDIA driver" in ran.out
        assert "is correct" in ran.out
        assert json.loads(command("explain", 1, 4096, 14336, "--json").out)["kernel"] in ran.out
        assert not list(tmp_path.iterdir())

    def test_bench_can_fail_its_check(self, command, monkeypatch):
        monkeypatch.setattr(hotgemm, "linear", lambda x, weight: x @ weight.T + 1)
        assert command("bench", "1x8x8").status == 1

    def test_bench_json_has_plans_and_no_times(self, command):
        found = json.loads(command("bench", "4096x4096", "--m", "1,4096", "--dtype", "bf16,tf32", "--json").out)
        assert found["results"] == []
        assert [(row["m"], row["plan"]["kernel"].split("_")[1]) for row in found["plans"]] == [
            (m, dtype) for dtype in ("bf16", "tf32") for m in (1, 4096)
        ]

    def test_bench_and_explain_take_a_format(self, command):
        plans = json.loads(command("bench", "1x4096x4096", "--format", "INT4, fp8-block,dense", "--json").out)["plans"]
        kernels = [(row["format"], row["plan"]["kernel"].split("_")[1]) for row in plans]
        assert kernels == [("int4", "int4f16"), ("fp8_block", "fp8block"), (None, "f16")]
        assert json.loads(command("explain", "1x4096x4096", "--format", "int4", "--json").out) == plans[0]["plan"]

    @pytest.mark.parametrize("name", ["dense", "int4"])
    def test_bench_and_explain_show_both_products_of_experts(self, command, name):
        layer = "--experts", "128x8x2048x768", "--format", name
        (row,) = json.loads(command("bench", *layer, "--m", 16, "--json").out)["plans"]
        assert json.loads(command("explain", 16, *layer, "--json").out) == row["plan"]
        shown = command("explain", 16, *layer).out
        assert all(row["plan"][product]["kernel"] in shown for product in ("gate_up", "down"))

    @pytest.mark.parametrize("typed", ["16 4096 14336", "16x4096x14336", "16,4096,14336", "16, 4,096, 14k"])
    def test_explain_gives_the_librarys_plan(self, command, typed):
        x, weight = (torch.empty(rows, 14336, dtype=torch.float16, device="meta") for rows in (16, 4096))
        plan = hotgemm.explain(x, weight, card="H100")
        assert json.loads(command("explain", *typed.split(), "--json").out) == plan
        assert plan["kernel"] in command("explain", *typed.split()).out


@pytest.mark.usefixtures("made_up_times")
class TestReport:
    def test_the_table_shows_a_loss_as_plainly_as_a_win(self, command):
        ran = command("bench", "4096x14336", "--m", "1,2", "--protocol", "chain")
        rows = [" ".join(line.split()) for line in ran.out.splitlines()]
        assert ran.status == 0
        assert "4096x14336 1 40.0 2.9 2.94 2.00x 1.25x" in rows
        assert "2 40.0 5.9 2.94 2.00x loss 0.80x" in rows
        assert "geometric mean 2.00x 1.00x" in rows
        assert "slower in 1 of 2" in ran.out

    def test_json_has_standard_output_to_itself(self, command):
        ran = command("bench", "1x4096x14336", "--json")
        cold, chain = json.loads(ran.out)["results"]
        assert (cold["protocol"], chain["protocol"]) == ("cold", "chain")
        assert chain["speedups"] == {"PyTorch": 2, "cuBLASLt": 1.25}
        assert "TFLOP/s" in ran.err

    @pytest.mark.parametrize(("m", "status"), [(3, 1), (4, 130)])
    def test_results_survive_an_early_end(self, command, m, status):
        ran = command("bench", "64x64", "--m", f"1,{m},2", "--protocol", "cold", "--json")
        assert ran.status == status
        assert [result["m"] for result in json.loads(ran.out)["results"]] == [1]
        assert "after 1 of 3 cases" in ran.err

    def test_the_plot_has_a_line_for_each_weight(self, command, tmp_path):
        pytest.importorskip("matplotlib")
        assert command("bench", "64x64", "32x64", "--m", "1,2", "--plot", tmp_path / "plot.svg").status == 0
        picture = (tmp_path / "plot.svg").read_text()
        assert all(label in picture for label in ("64x64", "32x64", "a made-up card", "cold", "chain"))


class TestCode:
    @pytest.fixture
    def code(self, command):
        def show(*arguments):
            ran = command("explain", *arguments)
            if "is needed, from the CUDA toolkit" in ran.err:
                pytest.skip(ran.err)
            assert ran.status == 0, ran.err
            return ran.out

        return show

    def test_every_kernel_has_a_symbol_of_its_own(self):
        kernels = capi.build_info()["kernels"]
        # A tcgen05 kernel learns its width at run time.
        compiled = {kernel.rpartition("_")[0] if kernel.startswith("tcgen05") else kernel for kernel in kernels}
        assert len({disassembly.symbol(kernel) for kernel in kernels}) == len(compiled)

    def test_sass_is_the_chosen_kernels_alone(self, code):
        text = code(4096, 4096, 4096, "--card", "H100", "--dtype", "bf16", "--sass")
        assert text.count("Function :") == 1
        assert re.search(r"HGMMA\.\w+\.F32\.BF16", text)

    def test_ptx_is_the_chosen_kernels_alone_and_whole(self, code):
        if "compute_90" not in capi.build_info()["architectures"]:
            pytest.skip("this build has no PTX")
        text = code(4096, 4096, 4096, "--card", "A100", "--dtype", "tf32", "--ptx")
        assert text.count(".entry") == text.count(".target") > 0
        assert text.count("{") == text.count("}")
        assert re.search(r"mma\.sync.*tf32", text)

    def test_a_missing_tool_is_named(self, command, monkeypatch):
        monkeypatch.setattr(disassembly, "_tool_path", lambda: "/nowhere")
        ran = command("explain", 1, 64, 64, "--card", "H100", "--ptx")
        assert ran.status == 1
        assert "pip install nvidia-cuda-cuobjdump" in ran.err


@pytest.mark.parametrize(
    ("tool", "behaviour", "need"),
    [
        ("uname", "echo Darwin", "Linux is needed"),
        ("nvidia-smi", "echo 535.104.05", "driver 580 or later, and this machine has 535.104.05"),
        ("python3", "exit 1", "Python 3.10 or later"),
    ],
)
def test_setup_names_what_the_machine_lacks_before_it_installs_anything(tmp_path, tool, behaviour, need):
    (tmp_path / tool).write_text(f"#!/bin/sh\n{behaviour}\n")
    (tmp_path / tool).chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HOTGEMM_VENV": str(tmp_path / "venv")}
    script = Path(__file__).parents[2] / "scripts/setup"
    ran = subprocess.run([script], env=variables, capture_output=True, text=True, check=False)
    assert ran.returncode == 1
    assert need in ran.stderr
    assert not (tmp_path / "venv").exists()
