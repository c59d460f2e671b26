"""DTensor operands and expert parallelism on two gloo ranks, whose local products run on the twin."""

import torch
import torch.distributed as dist
from expert_layer import exact, extras, operands
from ranks import RANKS, on_each_rank
from support import assert_same, error, whole

import hotgemm
from hotgemm import _options


def check_linear(shard, Shard, Replicate, Partial):  # noqa: N803
    x, weight, bias, residual = (whole(*shape, device="cpu") for shape in [(2, 5, 24), (14, 24), (14,), (2, 5, 14)])
    every = Replicate()
    for of_x, of_weight, of_bias, of_result in [
        (every, every, every, every),
        (every, Shard(0), Shard(0), Shard(2)),
        (Shard(2), Shard(1), every, Partial()),
        (Shard(0), every, every, Shard(0)),
        (Shard(1), every, every, Shard(1)),  # five rows: the shards differ in size
    ]:
        operands = shard(x, of_x), shard(weight, of_weight), shard(bias, of_bias)
        y = hotgemm.linear(*operands)
        assert y.placements == (of_result,)
        assert_same(y.full_tensor(), hotgemm.linear(x, weight, bias))
        for addend in (residual, residual[:1, :, :1], residual[0, 0]):
            y = hotgemm.linear(*operands, residual=shard(addend, every))
            assert_same(y.full_tensor(), hotgemm.linear(x, weight, bias, residual=addend))
        for activation in ("relu", "relu2_glu", hotgemm.ClampedSwiGLU(7), hotgemm.ClampedSwiGLU(3)):
            y = hotgemm.linear(*operands, activation=activation, out_dtype=torch.float32)
            assert_same(
                y.full_tensor(), hotgemm.linear(x, weight, bias, activation=activation, out_dtype=torch.float32)
            )
        y = hotgemm.linear(*operands, rms_norm=(shard(x[0, 0], every), 1e-5))
        assert error(y.full_tensor(), hotgemm.linear(x, weight, bias, rms_norm=(x[0, 0], 1e-5)).double()) < 1e-3
        out = shard(torch.zeros_like(residual), every)
        assert hotgemm.linear(*operands, out=out) is out
        assert_same(out.full_tensor(), hotgemm.linear(x, weight, bias))


def check_matmul(shard, Shard, Replicate, Partial):  # noqa: N803
    for shapes in [((6, 8), (8, 4)), ((2, 6, 8), (8, 4)), ((2, 1, 6, 8), (4, 8, 4)), ((8,), (2, 8, 4)), ((6, 8), (8,))]:
        a, b = (whole(*shape, device="cpu") for shape in shapes)
        for of_a in [Replicate(), *map(Shard, range(a.dim()))]:
            for of_b in [Replicate(), *map(Shard, range(b.dim()))]:
                assert_same(hotgemm.matmul(shard(a, of_a), shard(b, of_b), alpha=2.0).full_tensor(), 2 * (a @ b))
    a = whole(8, 8, device="cpu")
    assert hotgemm.matmul(shard(a, Shard(1)), shard(a, Shard(0))).placements == (Partial(),)
    out = shard(a.clone(), Replicate())
    hotgemm.matmul(shard(a, Shard(1)), shard(a, Shard(0)), out=out, beta=1.0)
    assert_same(out.full_tensor(), a @ a + a)


def check_gradients_and_compiled_code(shard, Shard, Replicate, Partial):  # noqa: N803
    def block(x, up, down, bias):
        return hotgemm.linear(hotgemm.linear(x, up, constant_weight=True), down, bias)

    plain = [whole(*shape, device="cpu", dtype=torch.float32) for shape in [(4, 8), (16, 8), (8, 16), (8,)]]
    sharded = [shard(*each) for each in zip(plain, [Replicate(), Shard(0), Shard(1), Replicate()], strict=True)]
    flags = []

    def backend(graph, inputs):
        flags.extend(node.args[2] for node in graph.graph.nodes if "hotgemm" in str(node.target))
        return graph

    assert_same(torch.compile(block, fullgraph=True, backend=backend)(*sharded).full_tensor(), block(*plain))
    assert [each & _options.CONSTANT_WEIGHT for each in flags] == [0, 0]  # DTensor may copy a weight just before
    for each in plain + sharded:
        each.requires_grad_()
    block(*plain).sum().backward()
    block(*sharded).full_tensor().sum().backward()
    assert_same([each.grad.full_tensor() for each in sharded], [each.grad for each in plain])


def check_expert_parallelism(rank):
    """Each rank holds half of the experts, and the others' ids fall outside its range."""
    layer = operands((9,), device="cpu", experts=6)
    layer |= extras(layer)
    own = {name: layer[name].chunk(RANKS)[rank] for name in ("gate_up", "down", "gate_up_bias", "down_bias")}
    own |= {"ids": layer["ids"] - rank * len(own["down"]), "residual": layer["residual"] if rank == 0 else None}
    total = hotgemm.experts(**layer | own, out=torch.empty(9, 48))
    dist.all_reduce(total)
    assert error(total, exact(**layer)) < 1e-3


def run_rank(rank, store):
    from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor, init_device_mesh

    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", (RANKS,))
    torch.manual_seed(0)
    for check in (check_gradients_and_compiled_code, check_linear, check_matmul):
        check(lambda tensor, placement: distribute_tensor(tensor, mesh, [placement]), Shard, Replicate, Partial)
    check_expert_parallelism(rank)


def test_two_ranks_give_the_values_of_one(tmp_path):
    on_each_rank(run_rank, tmp_path / "store")
