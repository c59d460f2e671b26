"""The plugin against vLLM's own layer classes, loader and cache key. No engine is started."""

import logging
import sys
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch
from support import Operators, assert_same, reference, whole
from torch import nn

from hotgemm._integrations import vllm as integration


def test_the_entry_point_does_nothing_unless_asked(monkeypatch):
    tomllib = pytest.importorskip("tomllib")
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    register = EntryPoint("hotgemm", project["entry-points"]["vllm.general_plugins"]["hotgemm"], "").load()
    monkeypatch.setitem(sys.modules, "vllm", None)
    monkeypatch.delenv("HOTGEMM_VLLM", raising=False)
    register()
    monkeypatch.setenv("HOTGEMM_VLLM", "1")
    with pytest.raises(ImportError, match="vllm"):
        register()


@pytest.fixture
def plugin(monkeypatch):
    """Registers the plugin for one test, and gives the lines that it logs."""
    pytest.importorskip("vllm")
    from vllm import envs
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader

    monkeypatch.setattr(UnquantizedLinearMethod, "apply", UnquantizedLinearMethod.apply)
    monkeypatch.setattr(BaseModelLoader, "load_model", BaseModelLoader.load_model)
    monkeypatch.setenv("HOTGEMM_VLLM", "1")
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logger = logging.getLogger("vllm.plugins.hotgemm")
    logger.setLevel(logging.INFO)  # as an engine does for all of vLLM's loggers
    monkeypatch.setattr(logger, "handlers", [handler])
    assert "HOTGEMM_VLLM" not in envs.compile_factors()
    integration.register()
    integration.register()
    yield lines
    del envs.environment_variables["HOTGEMM_VLLM"]
    integration._install.cache_clear()


@pytest.fixture
def load(monkeypatch, tmp_path):
    """Runs vLLM's `load_model` on one layer of each class, the last in fp32."""
    pytest.importorskip("vllm")
    from vllm.config import DeviceConfig, ModelConfig, VllmConfig, set_current_vllm_config
    from vllm.model_executor import parameter
    from vllm.model_executor.layers import linear
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader

    monkeypatch.setattr(parameter, "get_tensor_model_parallel_rank", lambda: 0)
    monkeypatch.setattr(parameter, "get_tensor_model_parallel_world_size", lambda: 1)

    class Loader(BaseModelLoader):
        def download_model(self, model_config):
            raise AssertionError

        def create_model(self, **ignored):
            common = {"disable_tp": True, "return_bias": False}
            return nn.Sequential(
                linear.QKVParallelLinear(32, 8, 4, 2, **common),
                linear.MergedColumnParallelLinear(32, [16, 16], bias=False, **common),
                linear.RowParallelLinear(32, 24, **common),
                linear.ReplicatedLinear(32, 8, **common),
                linear.ReplicatedLinear(32, 8, params_dtype=torch.float32, **common),
            )

        def load_weights(self, model, model_config):
            for each in model.parameters():
                each.data.copy_(whole(*each.shape, device=each.device))

    def run(device, change=lambda config: None):
        from tiny_models import tiny

        tiny("cpu").save_pretrained(tmp_path)
        config = VllmConfig(device_config=DeviceConfig(device))
        change(config)
        model_config = ModelConfig(str(tmp_path), dtype="bfloat16", skip_tokenizer_init=True)
        with set_current_vllm_config(config):
            return Loader(config.load_config).load_model(vllm_config=config, model_config=model_config)

    return run


def test_sixteen_bit_layers_are_taken_and_counted(plugin, load, hopper):
    model = load(hopper)
    assert len(plugin) == 1
    assert "took 4 of 5 linear layers" in plugin[0]
    for layer in model:
        x = whole(3, 32, device=hopper, dtype=layer.weight.dtype)
        with torch.no_grad(), Operators() as operators:
            y = layer(x)
        assert ("hotgemm::linear" in operators.names) == (x.dtype is torch.bfloat16)
        assert_same(y, reference(x, layer.weight.data, layer.bias))
    x = whole(3, 32, device=hopper, dtype=torch.bfloat16)
    with torch.no_grad():
        assert_same(torch.compile(model[0], fullgraph=True, backend="aot_eager")(x), model[0](x))


def test_nothing_is_taken_with_offloading_or_batch_invariance(plugin, load, hopper, monkeypatch):
    load(hopper, lambda config: setattr(config.offload_config.uva, "cpu_offload_gb", 1))
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    load(hopper)
    assert ["took 0 of 5" in line for line in plugin] == [True, True]


def test_the_options_enter_the_compile_cache_key(plugin):
    from vllm import envs

    import hotgemm

    plain = envs.compile_factors()
    assert hotgemm.__version__ in plain["HOTGEMM_VLLM"]
    with hotgemm.options(portable=True):
        assert envs.compile_factors() != plain
