"""The benchmark's parts. Without a GPU, stand-ins take the place of the GPU's clock and of cuBLASLt's arithmetic."""

import contextlib
import ctypes
import gc
import json
from types import SimpleNamespace

import pytest
import torch
from torch.autograd import DeviceType

import hotgemm
from hotgemm._bench import contenders, cublaslt, measure, rivals, spelling, timing, workloads
from hotgemm._bench.case import DTYPES, LAYOUTS, Case


def gather(*sources, ms=(), dtypes=(), layouts=()):
    return workloads.gather([str(source) for source in sources], ms, dtypes, layouts)[0]


class TestSpelling:
    @pytest.mark.parametrize(
        "typed", ["4096x14336", "4096X14336", "4096\u00d714336", "4096*14336", "4096 x 14336", "4,096x14,336", "4kx14K"]
    )
    def test_a_shape(self, typed):
        assert gather(typed, ms=[3]) == gather(*typed.split(), ms=[3]) == [Case(3, 4096, 14336)]

    @pytest.mark.parametrize("typed", ["128x256,512x128", "128x256, 512x128", "128x256;512x128", "128x256 512x128"])
    def test_a_list_of_shapes(self, typed):
        assert spelling.shapes(typed) == [(128, 256), (512, 128)]

    @pytest.mark.parametrize("typed", [["1,16,256"], ["1, 16, 256,"], ["1 16 256"], ["1", "16,256", "16"]])
    def test_a_list_of_sizes(self, typed):
        assert spelling.sizes(typed) == [1, 16, 256]

    @pytest.mark.parametrize("typed", ["0", "-1", "1.5", "1,024", "ten", "2147483648"])
    def test_a_wrong_size(self, typed):
        with pytest.raises(ValueError, match="expected a"):
            spelling.sizes([typed])

    def test_dtypes_and_layouts(self):
        assert spelling.dtypes(["Half,torch.bfloat16", "TF32 float32"]) == ["fp16", "bf16", "tf32", "fp32"]
        assert spelling.layouts(["TN,nt"]) == ["tn", "nt"]
        assert spelling.layouts(["all"]) == list(LAYOUTS)

    def test_all_keeps_the_words_beside_it(self):
        assert spelling.weight_formats(["dense,all", "int4"]) == [None, *spelling.weight_formats(["all"])]
        with pytest.raises(ValueError, match="nf4"):
            spelling.weight_formats(["all,nf4"])

    def test_protocols_and_layers_of_experts_are_lists_too(self):
        assert spelling.protocols(["cold, Chain"]) == spelling.protocols(["all"]) == ["cold", "chain"]
        layers = [(8, 2, 64, 128), (128, 8, 2048, 768)]
        assert spelling.expert_layers(["8x2x64x128,128x8x2048x768"]) == layers
        assert spelling.expert_layers(["8,2,64,128", "128x8x2,048x768"]) == layers


class TestTraces:
    @pytest.fixture
    def trace(self, tmp_path):
        def add(name, dtype, op_type="gemm"):
            definition = {
                "op_type": op_type,
                "axes": {
                    "M": {"type": "var"},
                    "N": {"type": "const", "value": 96},
                    "K": {"type": "const", "value": 64},
                },
                "inputs": {"A": {"shape": ["M", "K"], "dtype": dtype}, "B": {"shape": ["N", "K"], "dtype": dtype}},
            }
            lines = "".join(json.dumps({"workload": {"axes": {"M": m}}}) + "\r\n\r\n" for m in (16, 1, 16))
            for path, text in {
                tmp_path / "definitions" / op_type / f"{name}.json": json.dumps(definition),
                tmp_path / "workloads" / op_type / f"{name}.jsonl": lines,
            }.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text)

        add("dense", "bfloat16")
        add("narrow", "float8_e4m3fn")
        add("other", "float16", op_type="rmsnorm")
        return tmp_path

    def test_a_folder(self, trace):
        cases, (note,) = workloads.gather([str(trace)], [], [], [])
        assert cases == [Case(1, 96, 64, "bf16"), Case(16, 96, 64, "bf16")]
        assert "narrow.json" in note

    @pytest.mark.parametrize("part", ["definitions/gemm/dense.json", "workloads/gemm/dense.jsonl", "workloads"])
    def test_a_part_of_it(self, trace, part):
        assert gather(trace / part) == gather(trace)

    def test_an_empty_workload_file_is_named(self, trace):
        (trace / "workloads/gemm/dense.jsonl").write_text("")
        with pytest.raises(ValueError, match=r"no workload in a workloads/dense\.jsonl"):
            gather(trace)

    def test_options_replace_what_the_trace_says(self, trace):
        assert gather(trace, ms=[7], dtypes=["fp16"], layouts=["nn"]) == [Case(7, 96, 64, "fp16", "nn")]

    def test_a_workload_without_m(self, trace):
        (trace / "workloads/gemm/dense.jsonl").write_text('{"workload": {"axes": {}}}')
        with pytest.raises(ValueError, match=r"dense\.jsonl: expected"):
            gather(trace)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_says_how_each_operand_is_stored(layout):
    x, weight = Case(3, 5, 7, layout=layout).operands("cpu")
    assert x.stride() == {"n": (7, 1), "t": (1, 3)}[layout[0]]
    assert weight.T.stride() == {"n": (5, 1), "t": (1, 7)}[layout[1]]


class ImaginaryGpu:
    """Graphs, events and a profiler over a clock that each kernel advances by the time that it is said to take."""

    def __init__(self, monkeypatch):
        self.now_ns, self.capturing, self.seen, self.records_to_lose = 0, None, [], 0
        for name, value in {
            "CUDAGraph": self.graph,
            "Event": self.event,
            "stream": contextlib.nullcontext,
            **dict.fromkeys(["synchronize", "graph_pool_handle", "current_device"], lambda: 0),
        }.items():
            monkeypatch.setattr(torch.cuda, name, value)
        monkeypatch.setattr(torch, "empty", lambda *_, **__: SimpleNamespace(bitwise_not_=self.flush))
        monkeypatch.setattr(timing, "_capture_stream", lambda _: None)
        monkeypatch.setattr(timing, "profile", self.profile)

    def launch(self, name, microseconds):
        if self.capturing is not None:
            self.capturing.append((name, microseconds))
        else:
            self.seen.append((name, self.now_ns, self.now_ns + 1000 * microseconds))
            self.now_ns += 1000 * (microseconds + 1)  # a microsecond passes between kernels

    def flush(self):
        self.launch("elementwise<bitwise_not>", 90)

    def graph(self):
        kernels = []
        return SimpleNamespace(
            capture_begin=lambda pool: setattr(self, "capturing", kernels),
            capture_end=lambda: setattr(self, "capturing", None),
            replay=lambda: [self.launch(*kernel) for kernel in kernels],
        )

    def event(self, enable_timing):
        event = SimpleNamespace(
            record=lambda: setattr(event, "ns", self.now_ns), elapsed_time=lambda end: (end.ns - event.ns) / 1e6
        )
        return event

    @contextlib.contextmanager
    def profile(self, activities):
        def record(name, start, end, device=DeviceType.CUDA):
            return SimpleNamespace(
                name=lambda: name, start_ns=lambda: start, end_ns=lambda: end, device_type=lambda: device
            )

        self.seen, records = [], []
        yield SimpleNamespace(profiler=SimpleNamespace(kineto_results=SimpleNamespace(events=lambda: records)))
        if self.records_to_lose:
            self.records_to_lose -= 1
            del self.seen[1]
        records += [record(*kernel) for kernel in reversed(self.seen)]
        records.append(record("cudaDeviceSynchronize", self.now_ns, self.now_ns + 10**6, DeviceType.CPU))


class TestTiming:
    @pytest.fixture
    def imaginary(self, monkeypatch):
        return ImaginaryGpu(monkeypatch)

    @pytest.fixture
    def calls(self, imaginary):
        return {
            "one kernel": lambda i: imaginary.launch(f"copy {i}", 10),
            "two kernels": lambda _: (imaginary.launch("product", 8), imaginary.launch("reduction", 3)),
        }

    def test_cold_spans_a_call_and_not_the_flush(self, calls):
        assert timing.cold(calls) == {"one kernel": 10, "two kernels": 12}

    def test_cold_starts_over_when_a_record_is_lost(self, imaginary, calls):
        imaginary.records_to_lose = 1
        assert timing.cold(calls) == {"one kernel": 10, "two kernels": 12}
        imaginary.records_to_lose = 100
        with pytest.raises(RuntimeError, match="recorded 17 of 18"):
            timing.cold(calls)

    def test_chain_counts_the_gaps_and_cycles_through_the_copies(self, imaginary, calls):
        assert timing.chain(calls, copies=5) == pytest.approx({"one kernel": 11, "two kernels": 13})
        _warm_up, *used = (int(name[5:]) for name, *_ in imaginary.seen if name.startswith("copy"))
        assert used == [0, 1, 2, 3, 4] * (len(used) // 5)

    def test_chain_without_graphs_launches_each_call(self, imaginary, calls, monkeypatch):
        monkeypatch.delattr(torch.cuda, "CUDAGraph")
        assert timing.chain(calls, copies=5, captured=False) == pytest.approx({"one kernel": 11, "two kernels": 13})

    def test_a_failed_call_ends_the_capture(self, imaginary):
        with pytest.raises(IndexError):
            timing.chain({"short of copies": [None].__getitem__}, copies=2)
        assert imaginary.capturing is None
        assert gc.isenabled()

    @pytest.mark.parametrize("weight_bytes", [2**19, 2**25, 2**31])
    def test_the_other_copies_overflow_l2(self, weight_bytes):
        assert (timing.copies_for(weight_bytes) - 1) * weight_bytes > 2 * 60 * 2**20


class CublasLtOnCpu:
    """The real library's descriptors, which need no GPU, and the product that its manual says they describe.

    Of its four algorithms, the first is refused at launch and the second writes nothing.
    """

    def __init__(self, real):
        self.real = real

    def __getattr__(self, name):
        own = {"Create": lambda _: 0, "Destroy": lambda _: 0, "MatmulAlgoGetHeuristic": self.offer, "Matmul": self.run}
        return own.get(name.removeprefix("cublasLt")) or getattr(self.real, name)

    def read(self, kind, target, attribute, c_type):
        value = c_type()
        size = ctypes.c_size_t(ctypes.sizeof(value))
        assert (
            getattr(self.real, f"cublasLt{kind}GetAttribute")(target, attribute, ctypes.byref(value), size, None) == 0
        )
        return value.value

    def matrix(self, address, layout):
        dtype = {0: torch.float32, 2: torch.float16, 14: torch.bfloat16}[
            self.read("MatrixLayout", layout, 0, ctypes.c_int)
        ]
        rows, columns, pitch = (self.read("MatrixLayout", layout, attribute, ctypes.c_int64) for attribute in (2, 3, 4))
        memory = (ctypes.c_char * (columns * pitch * dtype.itemsize)).from_address(address)
        return torch.frombuffer(memory, dtype=dtype).as_strided((rows, columns), (1, pitch))

    def offer(self, *arguments):
        self.check_signature("MatmulAlgoGetHeuristic", arguments)
        *_, results, count = arguments
        count._obj.value = 4
        for index in range(4):
            results[index].algo[0] = index
        return 0

    def run(self, *arguments):
        self.check_signature("Matmul", arguments)
        _, operation, _, a, a_layout, b, b_layout, _, _, _, d, d_layout, algorithm, *_ = arguments
        a, b = (
            matrix.T if self.read("MatmulDesc", operation, attribute, ctypes.c_int) else matrix
            for matrix, attribute in ((self.matrix(a, a_layout), 3), (self.matrix(b, b_layout), 4))
        )
        if algorithm[0] >= 2:
            self.matrix(d, d_layout).copy_(a.float() @ b.float())
        return 15 if algorithm[0] == 0 else 0

    def check_signature(self, name, arguments):
        for c_type, argument in zip(getattr(self.real, f"cublasLt{name}").argtypes, arguments, strict=True):
            c_type.from_param(argument)


@pytest.fixture
def few_copies(monkeypatch):
    monkeypatch.setattr(timing, "copies_for", lambda _: 3)


@pytest.fixture
def cublaslt_on_cpu(monkeypatch):
    if torch.version.cuda is None:
        pytest.skip("needs a PyTorch that ships cuBLASLt")
    stand_in = CublasLtOnCpu(cublaslt._library())
    monkeypatch.setattr(cublaslt, "_library", lambda: stand_in)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=0))


@pytest.mark.usefixtures("few_copies", "cublaslt_on_cpu")
class TestContenders:
    @pytest.mark.parametrize("m", [1, 5])
    @pytest.mark.parametrize("layout", LAYOUTS)
    @pytest.mark.parametrize("dtype", DTYPES)
    def test_only_cublaslts_correct_algorithms_enter(self, m, layout, dtype):
        with contenders.dense(Case(m, 24, 40, dtype, layout), "cpu") as field:
            assert len(field.opponents["cuBLASLt"]) == 2
        assert torch.get_float32_matmul_precision() == "highest"

    def test_the_fastest_algorithm_runs_the_final(self, monkeypatch):
        heats = {}

        def cold(calls, rounds):
            if "hotgemm" not in calls:
                heats.update(calls)
                return {"0": 9.0, "1": 4.0}
            assert calls["cuBLASLt"] is heats["1"]
            return {"hotgemm": 2.0, "PyTorch": 8.0, "cuBLASLt": 5.0}

        monkeypatch.setattr(timing, "cold", cold)
        run = measure.Run()
        run.measure(Case(2, 24, 40), ["cold"], "cpu")
        (result,) = run.results
        assert (result.speedups, result.speedup) == ({"PyTorch": 4, "cuBLASLt": 2.5}, 2.5)

    def test_a_missing_cublaslt_is_noted(self, monkeypatch):
        def refuse():
            raise cublaslt.CublasLtError("not loaded")

        monkeypatch.setattr(cublaslt, "_library", refuse)
        with contenders.dense(Case(2, 24, 40), "cpu") as field:
            assert list(field.opponents) == ["PyTorch"]
            assert "not loaded" in field.notes[0]

    @pytest.mark.parametrize("dtype", DTYPES)
    def test_a_wrong_result_is_not_timed(self, monkeypatch, dtype):
        monkeypatch.setattr(hotgemm, "linear", lambda x, weight, out, **_: torch.mm(x[:, 8:], weight[:, 8:].T, out=out))
        run = measure.Run()
        run.measure(Case(2, 24, 512, dtype), ["cold"], "cpu")
        assert not run.results
        assert "differs from PyTorch's" in run.failures[0]

    @pytest.mark.parametrize(("name", "own"), [("ternary", "torch int8"), ("int8", "torch int8"), ("fp8", "torch fp8")])
    def test_pytorchs_8_bit_operators_enter(self, name, own):
        with contenders.quantized(Case(3, 32, 256, format=name), "cpu") as field:
            if any("only supports per-tensor scaling for CPU" in note for note in field.notes):
                pytest.skip("this PyTorch scales fp8 by rows only on a GPU")
            assert list(field.opponents)[:3] == ["PyTorch", "cuBLASLt", own], field.notes

    def test_a_rival_that_refuses_or_errs_is_left_out_with_a_note(self, monkeypatch):
        def refusing(x, weight):
            raise AssertionError("K is too small\nfor this kernel")

        offered = {
            "refusing": refusing,
            "wrong": lambda x, weight: rivals.Product(lambda: x @ weight.dequantize().flip(1).T),
            "right": lambda x, weight: rivals.Product(lambda: x @ weight.dequantize().T),
        }
        monkeypatch.setattr(rivals, "available", lambda _: offered)
        monkeypatch.setattr(timing, "copies_for", lambda weight_bytes: 10000 // weight_bytes)
        with contenders.quantized(Case(2, 24, 64, format="int4"), "cpu") as field:
            assert list(field.opponents) == ["PyTorch", "cuBLASLt", "right"]
            for calls in field.opponents.values():
                calls[0](field.copies - 1)  # the 16-bit opponents have fewer copies
        assert field.notes == [
            "refusing is missing from some rows: K is too small",
            "wrong is missing from some rows: its result differs from PyTorch's",
        ]

    def test_a_wrong_low_bit_result_is_not_timed(self, monkeypatch):
        right = hotgemm.linear
        monkeypatch.setattr(hotgemm, "linear", lambda x, w, **rest: right(x if torch.is_tensor(w) else -x, w, **rest))
        run = measure.Run()
        run.measure(Case(2, 24, 64, format="int8"), ["cold"], "cpu")
        assert "dequantized weight" in run.failures[0]


def test_a_low_bit_weight_moves_fewer_bytes():
    assert [Case(1, 8, 16, format=name).bytes_moved - 48 for name in (None, "fp8", "ternary")] == [256, 128, 32]


@pytest.mark.parametrize("name", ["int4", "int8", "fp8", "fp8_block"])
def test_pytorchs_low_bit_operator_is_timed_on_hopper(gpu, monkeypatch, name):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU, where PyTorch has all of these operators")
    own = dict([next(iter(rivals.available(name).items()))])
    monkeypatch.setattr(rivals, "available", lambda _: own)  # the other libraries compile for minutes
    run = measure.Run()
    run.measure(Case(1, 4096, 4096, format=name), ["chain"])
    assert (run.notes, run.failures) == ([], [])
    assert list(run.results[0].microseconds) == ["hotgemm", "PyTorch", "cuBLASLt", *own]


@pytest.mark.parametrize(("dtype", "layout"), [("fp16", "nt"), ("bf16", "nn"), ("tf32", "tn"), ("fp32", "tt")])
def test_every_contender_is_timed_on_a_gpu(gpu, dtype, layout):
    run = measure.Run()
    run.measure(Case(16, 4096, 2048, dtype, layout), list(measure.PROTOCOLS))
    assert (run.notes, run.failures) == ([], [])
    assert [list(result.microseconds) for result in run.results] == [["hotgemm", "PyTorch", "cuBLASLt"]] * 2
