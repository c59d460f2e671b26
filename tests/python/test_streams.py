"""What only a real GPU shows: graphs, streams, threads, the order of launches, and which kernels run."""

import concurrent.futures
import ctypes

import pytest
import torch
from expert_layer import exact, extras, operands
from support import assert_same, error, reference, whole

import hotgemm
from hotgemm._ops import capi


def captured(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


@pytest.mark.parametrize("k", [8192, 8195], ids=["aligned", "unaligned"])
def test_a_graph_owns_all_the_memory_that_it_needs(k, gpu):
    x, weight = whole(130, k, device=gpu), whole(384, k, device=gpu)
    graph, y = captured(lambda: hotgemm.linear(x, weight))
    hotgemm.linear(whole(250, 2 * k, device=gpu), whole(1500, 2 * k, device=gpu))
    torch.cuda.empty_cache()
    for _ in range(5):
        x.random_(-3, 4)
        bystander = torch.zeros(1 << 22, device=gpu)
        graph.replay()
        assert_same(y, reference(x, weight))
        assert not bystander.any()


def test_the_product_runs_on_the_current_stream(gpu):
    x, weight = torch.zeros(8, 256, device=gpu, dtype=torch.float16), whole(64, 256, device=gpu)
    hotgemm.linear(x, weight)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        y = hotgemm.linear(x.fill_(1), weight)
    torch.cuda.synchronize()
    assert_same(y, reference(x, weight))


def test_new_threads_on_their_own_streams_share_a_weight(gpu):
    weight = whole(768, 6144, device=gpu)
    inputs = [whole(m, 6144, device=gpu) for m in (1, 12, 100, 400)]
    torch.cuda.synchronize()

    def repeat(x):
        first = hotgemm.linear(x, weight)  # before anything else has given this thread a CUDA context
        with torch.cuda.stream(torch.cuda.Stream()):
            rest = [hotgemm.linear(x, weight) for _ in range(150)]
        torch.cuda.synchronize()
        return torch.stack([first, *rest])

    with concurrent.futures.ThreadPoolExecutor(len(inputs)) as pool:
        for x, results in zip(inputs, pool.map(repeat, inputs), strict=True):
            assert_same(results, reference(x, weight).expand_as(results))


def test_a_threads_first_call_keeps_the_callers_context(gpu):
    driver = ctypes.CDLL("libcuda.so.1")

    def call(name, *arguments):
        assert getattr(driver, name)(*arguments) == 0, name

    def in_a_context_of_its_own():
        device, context, current, memory = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_uint64()
        call("cuDeviceGet", ctypes.byref(device), 0)
        call("cuCtxCreate_v2", ctypes.byref(context), 0, device)
        try:
            # PyTorch's allocator knows only the primary context, so the operands come from the driver.
            call("cuMemAlloc_v2", ctypes.byref(memory), ctypes.c_size_t(2 * 64 * 64 * 2))
            call("cuMemsetD16_v2", memory, ctypes.c_ushort(0x3C00), ctypes.c_size_t(64 * 64))  # ones
            problem = capi.problem(*[torch.empty(64, 64, device="meta", dtype=torch.float16)] * 2)
            problem.x.data = problem.weight.data = memory.value
            problem.out.data = memory.value + 64 * 64 * 2
            assert capi._library().hotgemm_gemm(problem, None, None, 0, None) == 0
            call("cuCtxGetCurrent", ctypes.byref(current))
            assert current.value == context.value
            out = torch.empty(64, 64, dtype=torch.float16)
            addresses = ctypes.c_void_p(out.data_ptr()), ctypes.c_uint64(problem.out.data)
            call("cuMemcpyDtoH_v2", *addresses, ctypes.c_size_t(out.nbytes))
            assert out.unique().tolist() == [64]
        finally:
            call("cuCtxDestroy_v2", context)

    call("cuInit", 0)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(in_a_context_of_its_own).result()


def test_a_weight_may_be_the_result_of_the_call_before(gpu):
    x, factor, basis = whole(2, 384, device=gpu), whole(192, 8192, device=gpu), whole(384, 8192, device=gpu)
    graph, y = captured(lambda: hotgemm.linear(x, hotgemm.linear(factor, basis), out_dtype=torch.float32))
    for _ in range(10):
        factor.random_(-3, 4)
        graph.replay()
        assert_same(y, reference(x, reference(factor, basis), dtype=torch.float32))


@pytest.mark.parametrize("m", [1, 8, 100, 600])
def test_constant_weight_changes_no_bit_of_a_chain(m, gpu):
    x = torch.randn(m, 1536, device=gpu, dtype=torch.bfloat16)
    weights = torch.randn(6, 1536, 1536, device=gpu, dtype=torch.bfloat16) / 40
    torch.cuda.synchronize()

    def chain(*, overlap):
        y = x
        for weight in weights:
            y = hotgemm.linear(y, weight, residual=y, constant_weight=overlap)
            if not overlap:
                torch.cuda.synchronize()
        return y

    graph, overlapped = captured(lambda: chain(overlap=True))
    for _ in range(10):
        x.normal_()
        graph.replay()
        assert_same(overlapped, chain(overlap=False))


@pytest.mark.parametrize("m", [1, 12, 700])
def test_one_graph_serves_every_routing(m, gpu):
    x, gate_up, down, *_ = operands((m,), device=gpu, experts=16, hidden=512, intermediate=256).values()
    router, skew = torch.randn(16, 512, device=gpu).half() / 20, torch.zeros(16, device=gpu)
    torch.cuda.synchronize()

    def block():
        routing = hotgemm.route(hotgemm.linear(x, router, skew, out_dtype=torch.float32, constant_weight=True), 3)
        return routing, hotgemm.experts(x, gate_up, down, *routing, residual=x, constant_weight=True)

    graph, (routing, y) = captured(block)
    for deviation in (0, 3, 30):
        x.normal_()
        skew.normal_(0, deviation)
        graph.replay()
        assert error(y, exact(x, gate_up, down, *routing, residual=x)) < 2e-3
        assert_same((routing, y), block())


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_only_our_kernels_run(gpu):
    x, weight, floats = whole(4, 6, 264, device=gpu), whole(128, 264, device=gpu), torch.ones(96, 96, device=gpu)
    layer = operands((2, 3), device=gpu)
    layer |= extras(layer)
    offsets = torch.arange(5, device=gpu)
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        hotgemm.linear(x, weight, weight[:, 0], rms_norm=(x[0, 0], 1e-6), activation="swiglu", residual=x[..., :64])
        hotgemm.linear(x[:, 1:, 1:], weight[:, 1:])
        hotgemm.matmul(x.mT, x)
        hotgemm.matmul(floats, floats)
        hotgemm.route(floats, 4)
        hotgemm.experts(**layer)
        hotgemm.grouped_linear(layer["x"][0], layer["gate_up"], offsets)
        torch.cuda.synchronize()
    launched = [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    assert len(launched) >= 7
    assert [name for name in launched if "hotgemm" not in name] == []


def test_tensors_on_a_gpu_that_is_not_the_current_one(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x, weight = whole(8, 256, device="cuda:1"), whole(64, 256, device="cuda:1")
    assert_same(hotgemm.linear(x, weight), reference(x, weight))
    assert torch.cuda.current_device() == 0
