"""`hotgemm export-solution`, and what FlashInfer-Bench makes of its files."""

import json
import os
import re
from pathlib import Path

import pytest
import torch

import hotgemm
from hotgemm._cli.export_solution import export_solution
from hotgemm._integrations.flashinfer_bench import selection


def gemm(n=256, k=512, dtype="float16"):
    return {
        "name": f"gemm_n{n}_k{k}",
        "op_type": "gemm",
        "axes": {"M": {"type": "var"}, "N": {"type": "const", "value": n}, "K": {"type": "const", "value": k}},
        "inputs": {"A": {"shape": ["M", "K"], "dtype": dtype}, "B": {"shape": ["N", "K"], "dtype": dtype}},
        "outputs": {"C": {"shape": ["M", "N"], "dtype": dtype}},
        "reference": "def run(A, B):\n    return A @ B.T",
    }


@pytest.fixture
def export(tmp_path):
    def run(definition, encoding="utf-8", **options):
        (tmp_path / "definition.json").write_text(json.dumps(definition), encoding=encoding)
        export_solution(tmp_path / "definition.json", tmp_path / "new" / "solution.json", **options)
        return json.loads((tmp_path / "new" / "solution.json").read_text())

    return run


@pytest.fixture
def sources():
    package = Path(hotgemm.__file__).parent
    if (package.parents[1] / "pyproject.toml").exists() and not (package / "lib" / "source").exists():
        pytest.skip("a checkout has the solution's sources only after `cmake --install`")


@pytest.fixture
def few_sizes(monkeypatch):
    monkeypatch.setattr(selection, "_token_counts", lambda: (1, 40, 5000))


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Validates and builds a solution as FlashInfer-Bench does."""
    monkeypatch.setenv("FIB_CACHE_PATH", str(tmp_path / "cache"))
    bench = pytest.importorskip("flashinfer_bench")
    from flashinfer_bench.compile.builders import PythonBuilder, TorchBuilder

    def run(definition, solution):
        solution = bench.Solution.model_validate(solution)
        (builder,) = (builder for builder in (PythonBuilder(), TorchBuilder()) if builder.can_build(solution))
        return builder.build(bench.Definition.model_validate(definition), solution)

    return run


def files_of(solution):
    return {source["path"]: source["content"] for source in solution["sources"]}


def kernels_of(solution):
    return set(re.findall(r'const Shipped \w+\("(\w+)"', "".join(files_of(solution).values())))


def test_ships_the_planners_choice_for_any_m_and_no_other_format(export, sources):
    shipped = kernels_of(export(gemm(4096, 14336)))
    weight = torch.empty(4096, 14336, dtype=torch.float16, device="meta")
    for m in (1, 7, 16, 35, 172, 289, 972, 2053, 2379, 8828, 16294, 100_000):
        for card in ("H100", "H200", "B200"):
            kernel = hotgemm.explain(weight.new_empty(m, 14336), weight, card=card)["kernel"]
            assert kernel == "pytorch" if card == "B200" and m > 16 else kernel in shipped
    assert all("_f16_" in kernel for kernel in shipped)


def test_ships_the_unproven_kernels_only_under_their_flag(export, sources, few_sizes, monkeypatch):
    monkeypatch.setenv("HOTGEMM_UNPROVEN_KERNELS", "1")
    assert not any(kernel.startswith("tcgen05") for kernel in kernels_of(export(gemm())))
    assert {"tcgen05_f16_16", "tcgen05_f16_256"} < kernels_of(export(gemm(), unproven_kernels=True))
    with pytest.raises(ValueError, match="float16 and bfloat16"):
        export(gemm(dtype="float32"), unproven_kernels=True)


@pytest.mark.parametrize(
    ("k", "dtype", "packs"), [(512, "bfloat16", False), (513, "float16", True), (512, "float32", True)]
)
def test_is_self_contained(export, sources, few_sizes, k, dtype, packs):
    solution = export(gemm(k=k, dtype=dtype))
    files = files_of(solution)
    assert set(re.findall(r'#include (?:"|<(?=hotgemm/))([\w/.]+)', "".join(files.values()))) <= set(files)
    assert ("relayout" in kernels_of(solution)) == packs
    assert f"kK = {k};" in files["solution/definition.h"]
    assert not any(re.search("<(torch|ATen|c10)/", text) for path, text in files.items() if "binding" not in path)
    compiled = [Path(path).name for path in files if path.endswith((".cpp", ".cu"))]
    assert len(set(compiled)) == len(compiled)  # PyTorch puts all objects in one folder
    assert all("#pragma GCC optimize" in text.split("#include")[0] for path, text in files.items() if ".cpp" in path)


@pytest.mark.skipif(not os.environ.get("HOTGEMM_TEST_SOLUTION_BUILD"), reason="scripts/test asks for this long build")
def test_the_cuda_solution_builds(export, build, sources, few_sizes, monkeypatch):
    from torch.utils.cpp_extension import CUDA_HOME

    if CUDA_HOME is None or torch.version.cuda is None:
        pytest.skip("needs a CUDA toolkit, and PyTorch for CUDA")
    on_gpu = torch.cuda.is_available()
    on_other_gpu = on_gpu and torch.cuda.get_device_capability() != (9, 0)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "" if on_other_gpu else "9.0a")
    run = build(gemm(), export(gemm(), unproven_kernels=True))
    a, b = (torch.randint(-2, 3, (rows, 512)).half() for rows in (300, 256))
    with pytest.raises(RuntimeError, match="must be on one GPU"):
        run(a, b)
    for m in (0, 1, 40, 300) if on_gpu else ():
        assert torch.equal(run(a[:m].cuda(), b.cuda()).cpu(), a[:m] @ b.T)


def test_the_python_solution_runs(export, build):
    solution = export(gemm(), python=True, author="a team")
    a, b = torch.randn(3, 512).half(), torch.randn(256, 512).half()
    torch.testing.assert_close(build(gemm(), solution)(a, b), a @ b.T)
    assert solution["author"] == "a team"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_reads_a_definition_as_editors_save_it(export, encoding):
    assert export(gemm(), encoding, python=True) == export(gemm(), python=True)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"op_type": "rmsnorm"}, "got 'rmsnorm'"),
        ({"name": ""}, 'no "name"'),
        ({"inputs": gemm(dtype="float8_e4m3fn")["inputs"]}, "all in one of"),
        ({"inputs": dict(reversed(gemm()["inputs"].items()))}, "expected C"),
        ({"outputs": gemm(dtype="float32")["outputs"]}, "all in one of"),
        ({"outputs": None}, "expected C"),
        ({"axes": gemm()["axes"] | {"N": {"type": "var"}}}, 'each have a "value"'),
        ({"axes": gemm(k=0)["axes"]}, "K: "),
    ],
)
def test_refuses_what_it_cannot_solve(export, tmp_path, change, words):
    with pytest.raises(ValueError, match=words):
        export(gemm() | change)
    assert not (tmp_path / "new").exists()


def test_never_overwrites_the_definition(tmp_path):
    path = tmp_path / "definition.json"
    path.write_text(json.dumps(gemm()))
    with pytest.raises(ValueError, match="the definition itself"):
        export_solution(path, path, python=True)
    assert json.loads(path.read_text()) == gemm()
