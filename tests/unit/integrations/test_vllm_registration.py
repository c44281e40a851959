"""Having ptxgen installed never breaks vLLM. These need neither vLLM nor torch."""

import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest

from ptxgen.integrations import vllm as plugin

PROJECT = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]


@pytest.fixture
def register(monkeypatch, caplog):
    """Register beside these versions, and give the steps that were taken and the warnings."""

    def beside(vllm, gguf_plugin=None):
        steps, versions = [], {"vllm": vllm, "vllm-gguf-plugin": gguf_plugin}
        monkeypatch.setattr(plugin.metadata, "version", versions.get)
        monkeypatch.setattr(plugin.util, "find_spec", lambda name: gguf_plugin)
        monkeypatch.setattr(plugin, "_register_checkpoints", lambda: steps.append("checkpoints"))
        monkeypatch.setattr(plugin, "_register_gguf", lambda: steps.append("gguf"))
        plugin.register()
        return steps, caplog.messages

    return beside


def test_the_entry_point_leads_to_register():
    value = PROJECT["entry-points"]["vllm.general_plugins"]["ptxgen"]
    assert metadata.EntryPoint("ptxgen", value, "vllm.general_plugins").load() is plugin.register


@pytest.mark.parametrize("version", ["0.26.0", "0.26.0+cu130", "0.30.1rc1.dev5+g1234", "0.36.2"])
def test_a_known_release_gets_our_layers(register, version):
    assert register(version, "0.0.5") == (["checkpoints", "gguf"], [])


def test_checkpoints_need_no_gguf_plugin(register):
    assert register("0.26.0") == (["checkpoints"], [])


@pytest.mark.parametrize("version", ["0.25.1", "0.37.0", "1.0.0"])
def test_another_vllm_is_left_alone_with_one_warning(register, version):
    warning = f"ptxgen leaves every model to vLLM: it supports vllm 0.26 to 0.36, not {version}."
    assert register(version, "0.0.5") == ([], [warning])


def test_so_is_another_gguf_plugin(register):
    warning = "ptxgen leaves GGUF files to vLLM: it supports vllm-gguf-plugin 0.0.5, not 0.0.6."
    assert register("0.26.0", "0.0.6") == (["checkpoints"], [warning])


def test_so_is_a_vllm_whose_modules_have_moved(monkeypatch, caplog):
    monkeypatch.setattr(plugin.metadata, "version", lambda name: "0.26.0")
    monkeypatch.setitem(sys.modules, "vllm.model_executor.layers.quantization", None)
    plugin.register()
    (warning,) = caplog.messages
    assert warning.startswith("ptxgen leaves every model to vLLM: this vllm is not as it expects (Module")
