"""`hotgemm check`: its trials on the kernels, and its supervisor on workers that go wrong."""

import ctypes
import os
import sys
from pathlib import Path

import pytest
import torch

from hotgemm._check import kernels as check
from hotgemm._check import operands, report, supervisor
from hotgemm._check.supervisor import Deadlines, Progress
from hotgemm._ops import capi, libraries


@pytest.fixture
def c_api(kernels, monkeypatch):
    """`kernels`, behind the C API too. The twin gets small products."""
    if kernels == "cuda":
        return kernels
    monkeypatch.setattr(libraries, "find", lambda name: twin_library())
    library = capi._library.__wrapped__()
    monkeypatch.setattr(capi, "_library", lambda: library)
    monkeypatch.setattr(check, "N", 72)
    monkeypatch.setattr(check, "K", 520)

    def gemm(problem, options):
        scratch = ctypes.create_string_buffer(capi.scratch_bytes(problem, options) + 256)
        start = -(-ctypes.addressof(scratch) // 256) * 256
        enqueue = getattr(library, capi._FUNCTIONS[type(problem)][0])
        capi._check(enqueue(problem, options, start, len(scratch) - 256, None))

    monkeypatch.setattr(capi, "gemm", gemm)
    return kernels


def twin_library():
    """The one that the twin's binding has loaded."""
    maps = Path(f"/proc/{os.getpid()}/maps").read_text().split()
    return next(word for word in maps if word.endswith("libhotgemm_twin.so"))


@pytest.mark.parametrize("kind", operands.kinds(), ids=lambda kind: f"{kind}-{kind.dtype}")
def test_every_format_has_operands_with_exact_products(c_api, kind):
    trials = dict(check.trials(kind, False, c_api))
    assert (
        trials[min(name for name in trials if name.startswith("portable") and name.endswith(("x16", "64x64")))]()
        is None
    )


def test_every_kernel_is_tried(c_api):
    if c_api == "cuda" and os.environ.get("HOTGEMM_POSE_AS"):
        pytest.skip("a pose takes kernels away")
    if c_api == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only Hopper takes them all")
    kind = operands.Kind(torch.float16, "int4")
    trials = {name: trial for grouped in (False, True) for name, trial in check.trials(kind, grouped, c_api)}
    assert trials.keys() == {name for name in capi.build_info()["kernels"] if "_int4f16_" in name}
    for kernel in ("grouped_swapped_int4f16_64", "gemv_int4f16_8", "grouped_gemv_int4f16_8"):
        assert trials[kernel]() is None


def test_every_launch_is_one_that_the_library_takes(c_api, monkeypatch):
    monkeypatch.setattr(capi, "gemm", capi.scratch_bytes)  # which plans, and runs nothing
    for name, trial in check.trials(operands.Kind(torch.float16), False, c_api):
        assert "wrong values" in trial(), name


@pytest.mark.parametrize("fault", [{"k": -8}, {"m": -1}, {"n": 1}], ids=["a short K", "a lost row", "past the edge"])
def test_a_wrong_kernel_is_found(c_api, monkeypatch, fault):
    gemm = capi.gemm

    def faulty(problem, options):
        if options is not None and "n" in fault:
            problem.out.data += 2
        elif options is not None:
            for size, change in fault.items():
                setattr(problem, size, getattr(problem, size) + change)
        gemm(problem, options)

    trial = dict(check.trials(operands.Kind(torch.float16), False, c_api))["portable_f16_32x16"]
    monkeypatch.setattr(capi, "gemm", faulty)
    assert "wrong values" in trial()


WORKER = """
import json, os, sys, time
progress = json.load(sys.stdin)
assert os.environ["HOTGEMM_UNPROVEN_KERNELS"] == "1"
for step in sys.argv[1:]:
    if step in progress["results"] or step.split("_")[0] in progress["abandoned"]:
        continue
    print("some library's words", flush=True)
    print(json.dumps({"started": step}), flush=True)
    if step.endswith("hangs"):
        time.sleep(600)
    if step.endswith("crashes"):
        sys.exit("out of luck")
    if step.endswith("faults"):
        print(json.dumps({"failed": "an illegal instruction"}), flush=True)
        sys.exit()
    print(json.dumps({"ended": step, "result": {"fault": None}}), flush=True)
print(json.dumps({"finished": True}))
"""


def supervise(*steps, deadlines=Deadlines(total=60, step=2)):  # noqa: B008
    return supervisor.run(deadlines, lambda step: None, [sys.executable, "-c", WORKER, *steps])


def test_a_hang_or_a_fault_is_a_line_in_the_report():
    progress = supervise("direct_hangs", "tcgen05_faults", "tcgen05_crashes", "tcgen05_skipped", "direct_right")
    text = report.text(progress, {"gpu": "NVIDIA B200"})
    assert "- direct_hangs: it hung" in text
    assert "- tcgen05_faults: an illegal instruction" in text
    assert "- tcgen05_crashes: the process ended with status 1: out of luck" in text
    assert "- tcgen05: given up" in text
    assert "tcgen05_skipped" not in progress.results
    assert progress.is_right("direct_right")
    assert "unset: its kernels fail" in text
    assert "PASSED" not in text


def test_running_out_of_time_is_no_pass():
    progress = supervise("tcgen05_hangs", deadlines=Deadlines(total=1, step=60))
    assert "the time ran out" in report.faults(progress)[0]
    assert "did not finish" in report.advice(progress)


def test_a_worker_that_cannot_start_is_not_started_again():
    progress = supervisor.run(Deadlines(), lambda step: None, [sys.executable, "-c", "import no_such_module"])
    assert "no_such_module" in progress.unfinished


@pytest.mark.parametrize(("unproven", "words"), [((5, 8), "Set "), ((10, 10), "Leave "), ((2, 12), "Leave ")])
def test_the_variable_is_advised_only_if_it_gains_and_never_loses_much(unproven, words):
    results = {"tcgen05_f16_16": {"fault": None}}
    for m, us in enumerate(unproven):
        times = {"pytorch": 10, "proven": 20, "unproven": us}
        results[f"timing fp16 {m}"] = {"us": times, "kernels": {"proven": "portable"}, "default": "pytorch"}
    text = report.text(Progress(results), {})
    assert "PASSED" in text
    assert text.splitlines()[-1].startswith(words + "HOTGEMM_UNPROVEN_KERNELS")
    assert "changes nothing" in report.advice(Progress({"direct_f16_16x8x1": {"fault": None}}))


@pytest.mark.parametrize("step", ["timing fp16 64x4096x4096", "preparing bfloat16 for bfloat16"])
def test_the_variable_is_not_advised_after_a_fault_that_may_be_its_kernels(step):
    gain = {"us": {"pytorch": 10, "proven": 20, "unproven": 5}, "kernels": {"proven": "portable"}, "default": "pytorch"}
    right, hung = {"tcgen05_f16_16": {"fault": None}, "timing fp16 1": gain}, {step: {"fault": "it hung"}}
    assert report.advice(Progress(right)).startswith("Set ")
    assert report.advice(Progress(right | hung)).startswith("Leave ")
    assert report.advice(Progress(hung)).startswith("Leave ")
