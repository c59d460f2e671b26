"""Accelerated models under the libraries that save, shard, offload, measure and adapt them."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import assert_same, error
from tiny_models import (
    FUSED_PRODUCTS,
    Products,
    accelerated,
    count_products,
    dequantized,
    logits,
    prompt,
    tiny,
)
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import hotgemm

accelerate = pytest.importorskip("accelerate")

ROUNDING = 0.04
dense_and_quantized = pytest.mark.parametrize("quantize", [None, "int4"])


def pair(device, quantize=None, **changes):
    """An accelerated model, and PyTorch's with the same weights."""
    original = tiny(device, **changes)
    model = accelerated(original, quantize=quantize)
    return model, dequantized(model, original)


def assert_close(model, plain):
    assert error(logits(model), logits(plain).double()) < ROUNDING


def promises(model):
    with Products() as products:
        logits(model)
    return products.promises()


def merged_buffer(model):
    return weakref.ref(model.model.layers[0].merged[0].weight.untyped_storage())


# Saving


@dense_and_quantized
def test_savers_keep_every_merged_projection(quantize, hopper, tmp_path):
    model, other = (accelerated(tiny(hopper, "qwen2"), quantize=quantize) for _ in range(2))
    accelerate.utils.save(model.state_dict(), tmp_path / "state", safe_serialization=True)
    safetensors.torch.save_model(model, tmp_path / "model")
    for file in ("state", "model"):
        assert safetensors.torch.load_file(tmp_path / file).keys() == model.state_dict().keys()
    safetensors.torch.load_model(other, tmp_path / "model")
    assert_same(logits(other), logits(model))


@dense_and_quantized
@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
def test_a_distributed_checkpoint(quantize, hopper, tmp_path):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

    model, other = (accelerated(tiny(hopper, num_hidden_layers=1), quantize=quantize) for _ in range(2))
    checkpoint.save(get_model_state_dict(model), checkpoint_id=tmp_path)
    checkpoint.load(state := get_model_state_dict(other), checkpoint_id=tmp_path)
    set_model_state_dict(other, state)
    assert_same(logits(other), logits(model))


def test_one_projection_is_saved_without_its_neighbours(hopper):
    weight = accelerated(tiny(hopper)).model.layers[0].self_attn.k_proj.weight
    copied = pickle.loads(pickle.dumps(weight))
    assert copied.untyped_storage().nbytes() == weight.nbytes
    assert_same(copied, weight)


@dense_and_quantized
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_saved_and_loaded(strict, quantize, hopper):
    class Logits(nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, tokens):
            return self.model(tokens, use_cache=False).logits

    model, file = accelerated(tiny(hopper, "qwen2", num_hidden_layers=1), quantize=quantize), io.BytesIO()
    with torch.no_grad():
        torch.export.save(torch.export.export(Logits(model), (prompt(model),), strict=strict), file)
        found = torch.export.load(io.BytesIO(file.getvalue())).module()(prompt(model))
    assert error(found.cpu(), logits(model).double()) < ROUNDING
    assert count_products(model) == 5


# Libraries that own or write the weights


@pytest.fixture
def mesh(hopper, tmp_path, monkeypatch):
    for library in ("GLOO", "NCCL"):
        monkeypatch.setenv(f"{library}_SOCKET_IFNAME", "lo")
    backend = "nccl" if hopper == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    yield dist.device_mesh.init_device_mesh(hopper, (1,))
    dist.destroy_process_group()


def fsdp1(model, mesh, use_orig_params):
    from torch.distributed.fsdp import FullyShardedDataParallel, wrap

    policy = wrap.ModuleWrapPolicy({type(model.model.layers[0])})
    return FullyShardedDataParallel(
        model, auto_wrap_policy=policy, device_id=model.device, use_orig_params=use_orig_params
    )


def fsdp2(model, mesh):
    from torch.distributed.fsdp import fully_shard

    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


SHARDINGS = {
    "FSDP1": lambda model, mesh: fsdp1(model, mesh, use_orig_params=False),
    "FSDP1 with the original parameters": lambda model, mesh: fsdp1(model, mesh, use_orig_params=True),
    "FSDP2": fsdp2,
}


def train_and_evaluate(model, tokens):
    optimizer, evaluations = torch.optim.SGD(model.parameters(), lr=0.05), []
    for _ in range(2):
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            evaluations.append(model(tokens, use_cache=False).logits)
    return torch.stack(evaluations)


@pytest.mark.filterwarnings("ignore:.*NO_SHARD")
@pytest.mark.parametrize("shard", SHARDINGS.values(), ids=SHARDINGS)
def test_fsdp_trains_and_evaluates_and_keeps_no_whole_weight(shard, mesh, hopper):
    model, plain = pair(hopper, num_hidden_layers=1)
    buffer, tokens = merged_buffer(model), prompt(plain)
    model = shard(model, mesh).to(hopper)
    hotgemm.accelerate(model)
    with Products() as products:
        found = train_and_evaluate(model, tokens)
    assert error(found, train_and_evaluate(plain, tokens).double()) < ROUNDING
    assert True not in products.promises()
    gc.collect()
    assert buffer() is None


@pytest.mark.filterwarnings("ignore:.*NO_SHARD")
@pytest.mark.parametrize("shard", SHARDINGS.values(), ids=SHARDINGS)
def test_fsdp_shards_the_rest_of_a_quantized_model(shard, mesh, hopper):
    model, plain = pair(hopper, "int4", family="qwen2", num_hidden_layers=1)
    with torch.no_grad():
        found = shard(model, mesh)(prompt(plain)).logits
    assert error(found.cpu(), logits(plain).double()) < ROUNDING


def test_restore_leaves_fsdp_in_place(mesh, hopper):
    model, plain = pair(hopper, num_hidden_layers=1)
    assert "FSDP" in hotgemm.restore(fsdp2(model, mesh)).left["model.layers.0"]
    assert isinstance(model.model.layers[0], dist.fsdp.FSDPModule)
    assert_close(model, plain)


@dense_and_quantized
def test_ddp_trains_and_evaluates(quantize, mesh, hopper):
    model, plain = pair(hopper, quantize, num_hidden_layers=1)
    trained = dict(model.named_parameters())
    for name, parameter in plain.named_parameters():
        parameter.requires_grad_(name in trained)
    found = train_and_evaluate(nn.parallel.DistributedDataParallel(model), prompt(plain))
    assert error(found, train_and_evaluate(plain, prompt(plain)).double()) < ROUNDING
    assert count_products(model) == 5


def test_parameters_in_a_flat_buffer_stay_there(hopper):
    model, plain = pair(hopper)
    flat = nn.utils.parameters_to_vector(model.parameters()).detach()
    nn.utils.vector_to_parameters(flat, model.parameters())
    assert promises(model) == {False}
    model.to(hopper).load_state_dict(plain.state_dict())
    assert "larger buffer" in hotgemm.accelerate(model).left["model.layers.0"]
    assert_close(model, plain)
    hotgemm.restore(model)
    assert {each.untyped_storage().data_ptr() for each in model.parameters()} == {flat.data_ptr()}


@dense_and_quantized
def test_offloading_frees_the_merged_weights(quantize, hopper):
    model, plain = pair(hopper, quantize, family="qwen2")
    accelerate.cpu_offload(model, execution_device=torch.device(hopper))
    with Products() as products, torch.no_grad():
        found = model(prompt(plain)).logits
    assert error(found.cpu(), logits(plain).double()) < ROUNDING
    assert products.promises() == {False}
    assert model.model.layers[0].merged is None


@dense_and_quantized
def test_hooks_outlive_a_change_of_class(quantize, hopper):
    model, plain = pair(hopper, quantize)
    for module in model.modules():
        accelerate.hooks.add_hook_to_module(module, accelerate.hooks.ModelHook())
    for each in (model, plain):
        each.model.layers[0].mlp.up_proj.weight.data *= 2
    hotgemm.restore(model)
    assert_close(model, plain)


def test_a_weight_is_not_read_early_just_after_a_write(hopper):
    model = accelerated(tiny(hopper))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.neg_()
    assert [promises(model), promises(model)] == [{False}, {True}]


@pytest.mark.parametrize("part", ["", "mlp"])
def test_nor_behind_a_hook_that_may_write_it(part, hopper):
    layer = (model := accelerated(tiny(hopper, num_hidden_layers=1))).model.layers[0]
    layer.get_submodule(part).register_forward_pre_hook(lambda *_: None)
    with Products() as products:
        logits(model)
    products.calls.pop()  # lm_head
    assert products.promises() == {False}


def test_functional_call_uses_its_weights_and_leaves_the_model_fused(hopper):
    model, other = accelerated(tiny(hopper)), tiny(hopper)
    with torch.no_grad():
        found = torch.func.functional_call(model, other.state_dict(), prompt(model)).logits
    assert error(found.cpu(), logits(other).double()) < ROUNDING
    assert count_products(model) == FUSED_PRODUCTS


# Measuring


@dense_and_quantized
@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook"])
def test_a_global_hook_sees_every_module(kind, quantize, hopper):
    (model, plain), seen = pair(hopper, quantize), set()
    with getattr(nn.modules.module, f"register_module_{kind}")(lambda module, *_: seen.add(module)):
        assert promises(model) == {False}
        assert_close(model, plain)
    assert seen >= {each for each in model.modules() if not isinstance(each, nn.ModuleList)}
    assert count_products(model) == FUSED_PRODUCTS


@dense_and_quantized
def test_a_model_has_the_flops_that_it_had(quantize, hopper):
    counts = []
    # On a GPU, the counter of PyTorch 2.11 refuses grouped queries.
    for model in pair(hopper, quantize, num_hidden_layers=1, num_key_value_heads=4):
        with FlopCounterMode(display=False) as counter:
            logits(model.requires_grad_(False))
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1]


@pytest.mark.parametrize("name", ["int4", "fp8"])
def test_each_quantized_byte_is_counted_once(name, device):
    model = accelerated(tiny(device), quantize=name)
    for each in (model, copy.deepcopy(model), model.half()):
        stored = {layer.stored for layer in each.modules() if hasattr(layer, "stored")}
        others = [*each.parameters(), *each.model.rotary_emb.buffers()]
        size = sum(weight.nbytes for weight in [*stored, *others])
        assert each.get_memory_footprint() == accelerate.utils.compute_module_sizes(each)[""] == size
    assert not any("stored" in key for key in model.state_dict())


def test_a_quantized_layer_follows_a_device_map(gpu):
    model, plain = pair("cpu", "int4")
    places = {"model.embed_tokens": "cpu", "model.layers": 0, "model.norm": 0, "model.rotary_emb": 0, "lm_head": 0}
    accelerate.dispatch_model(model, places)
    with torch.no_grad():
        assert error(model(prompt(plain).to(gpu)).logits.cpu(), logits(plain).double()) < ROUNDING


def test_a_quantized_layer_follows_its_buffers():
    hotgemm.accelerate(layer := nn.Linear(64, 8, bias=False), quantize="int4")
    for name, _ in list(layer.named_buffers()):
        accelerate.utils.set_module_tensor_to_device(layer, name, "meta")
    assert layer(torch.empty(2, 64, device="meta")).shape == (2, 8)


def test_a_fused_model_follows_its_buffers():
    model, plain = pair("cpu", "int4")
    logits(model)
    for name, _ in [*model.named_parameters(), *model.named_buffers()]:
        accelerate.utils.set_module_tensor_to_device(model, name, "meta")
    tokens = prompt(plain).to("meta")
    with torch.no_grad():
        assert model(tokens, attention_mask=torch.empty(1, 1, *tokens.shape[1:] * 2, device="meta")).logits.is_meta
    assert {each.stored.device.type for each in model.modules() if hasattr(each, "stored")} == {"meta"}
    assert all(layer.merged for layer in model.model.layers)


# Code that takes a quantized layer's weight for a tensor


@pytest.mark.parametrize(
    "changes",
    [
        {"family": "mamba", "state_size": 4},
        {"family": "bloom", "pretraining_tp": 2, "slow_but_exact": True},
        {"family": "rwkv", "attention_hidden_size": 64, "rescale_every": 1},
    ],
    ids=["Mamba multiplies", "BLOOM slices", "RWKV divides in place"],
)
def test_a_model_that_computes_with_a_weight(changes, hopper):
    original = tiny(hopper, attn_implementation="eager", **changes)
    model = accelerated(original, quantize="int4")
    assert_close(model, dequantized(model, original))


READINGS = {
    "left": lambda w, x: w @ x.T,
    "right": lambda w, x: x[:, :32] @ w,
    "transposed": lambda w, x: x @ w.T + x @ w.t() + x @ w.data.mT,
    "function": lambda w, x: F.linear(x, weight=w) + torch.einsum("mk,nk->mn", x, w),
    "list": lambda w, x: torch.cat([w, w.detach()]),
    "converted": lambda w, x: x @ w.to(x.device, x.dtype).T + w.float().sum(),
    "arithmetic": lambda w, x: (2 * w - x[0] / 2, -w, x[0] + w, w > 0, w == 0),
    "pieces": lambda w, x: (w[1:, 2], w.view(-1), w.chunk(2), list(w)[3]),
    "description": lambda w, x: (len(w), w.ndim, w.size(1), w.numel(), w.is_cuda, w.requires_grad),
}


@pytest.mark.parametrize("read", READINGS.values(), ids=READINGS)
def test_a_weight_reads_as_its_matrix(read, device):
    weight = accelerated(tiny(device, num_hidden_layers=1), quantize="int4").model.layers[0].self_attn.v_proj.weight
    x = torch.randn(3, 64, device=device, dtype=torch.bfloat16)
    assert_same(read(weight, x), read(weight.dequantize(), x))


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.data.zero_(),
        lambda w: w.detach().fill_(2),
        lambda w: w.__setitem__(0, 1.0),
        lambda w: w.requires_grad_(),
        lambda w: torch.neg(w, out=w),
        nn.init.normal_,
        nn.init.zeros_,
    ],
)
def test_a_write_in_place_is_refused_and_not_lost(write):
    hotgemm.accelerate(layer := nn.Linear(64, 8), quantize="int8")
    with pytest.raises(RuntimeError, match=r"hotgemm: a quantized weight cannot be changed in place; make the layer"):
        write(layer.weight)


def test_a_layer_takes_a_quantized_or_a_dense_weight(device):
    hotgemm.accelerate(layer := nn.Linear(64, 8, device=device, dtype=torch.float16), quantize="int8")
    matrix, x = torch.randn(8, 64, device=device).half(), torch.randn(3, 64, device=device).half()
    with pytest.raises(ValueError, match=r"weight must have shape \[8, 64\]"):
        layer.weight = nn.Parameter(matrix[:4])
    layer.weight = hotgemm.quantize(matrix, "int4")
    assert error(layer(x), F.linear(x, layer.weight, layer.bias).double()) < 0.01
    layer.weight = nn.Parameter(matrix)
    assert error(layer(x), F.linear(x, matrix, layer.bias).double()) < 0.01
    assert (set(layer.state_dict()), list(layer.buffers())) == ({"weight", "bias"}, [])


@pytest.mark.parametrize("use_dora", [False, True], ids=["LoRA", "DoRA"])
@pytest.mark.parametrize("safe_merge", [False, True])
def test_adapters_run_and_merge(use_dora, safe_merge, hopper):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(target_modules=["v_proj", "down_proj"], init_lora_weights=False, use_dora=use_dora)
        return peft.get_peft_model(model, config)

    model, plain = map(adapted, pair(hopper, "int4", num_hidden_layers=1))
    assert_close(model, plain)
    model = model.merge_and_unload(safe_merge=safe_merge)
    assert_close(model, plain)
    hotgemm.accelerate(model, quantize="int4")
    assert count_products(model) == 5


def test_compiled_code_reads_a_weight(kernels):
    hotgemm.accelerate(layer := nn.Linear(32, 32, device=kernels, dtype=torch.float16), quantize="int4")

    def without_a_break(x):
        x = x.to(layer.weight.device, layer.weight.dtype).view(-1, layer.weight.shape[1])
        return layer(x), F.linear(x, layer.weight), x @ layer.weight.T, hotgemm.linear(x, layer.weight)

    def with_operators(x):
        return layer.weight @ x, x @ layer.weight, x.matmul(layer.weight), layer.weight - x, layer.weight < x

    x = torch.randn(32, 32, device=kernels, dtype=torch.float16)
    for function in (without_a_break, with_operators):
        compiled = torch.compile(function, fullgraph=function is without_a_break, backend="aot_eager")
        assert_same(compiled(x), function(x))
