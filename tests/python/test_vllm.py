"""The plugin's entry point. The tests that import vLLM, which changes PyTorch's settings, are in vllm_plugin/."""

import sys
import types
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest

from hotgemm._integrations import vllm as plugin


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


@pytest.mark.parametrize("version", ["0.34.2", "0.350.0", "dev"])
def test_another_version_of_vllm_is_left_alone(version, monkeypatch):
    lines = []
    monkeypatch.setitem(sys.modules, "vllm", types.SimpleNamespace(__version__=version))
    monkeypatch.setattr(plugin.logger, "warning", lambda line, *values: lines.append(line % values))
    monkeypatch.setenv("HOTGEMM_VLLM", "1")
    plugin.register()
    assert lines == [f"hotgemm takes nothing: it supports vLLM 0.35, and this is {version}."]
