"""Files that the release wrote still open, and mean what they meant."""

import json
import shutil

import numpy as np
import pytest

import ptxgen
from ptxgen import mixed
from ptxgen.checking import F16_LIMIT, check
from ptxgen.testing import assert_correct
from tests.cases import expected_outputs
from tests.release.launches import FOLDER


def runnable(target, device):
    if device != "sim" and not ptxgen.TARGETS[target].runs_on(ptxgen.resolve_device(device).capability):
        pytest.skip(f"this GPU cannot run {target}")
    return target


@pytest.mark.parametrize("index", [0, 1])
def test_an_exported_kernel_loads_and_is_right(index, device):
    exported = ptxgen.read_export(FOLDER / "export")[index]
    runnable(exported.manifest["target"], device)
    assert not exported.edited
    assert exported.rebuild().verify(device, program=exported.load())


def test_an_export_is_brought_up_to_date_in_place(tmp_path):
    folder = shutil.copytree(FOLDER / "export", tmp_path / "export")
    kept = ptxgen.Request(ptxgen.find_variant("RmsNorm"), {"hidden_size": 128})
    ptxgen.export([kept], folder)
    assert sorted(path.name for path in folder.iterdir()) == ["manifest.json", "rms_norm.sm_80.ptx"]
    assert ptxgen.read_export(folder)[0].ptx == kept.build().ptx


@pytest.mark.parametrize("index", [0, 1, 2])
def test_a_tuned_configuration_is_found_and_is_right(index, device):
    record = json.loads((FOLDER / "tuning.jsonl").read_text().splitlines()[index])
    target = runnable(record["target"], device)
    request = ptxgen.Request(ptxgen.find_variant(record["kernel"]), record["parameters"], target)
    kernel = ptxgen.Tuning.read(FOLDER / "tuning.jsonl").apply(request).build()
    assert kernel.parameters["config"] == record["config"]
    assert_correct(kernel, device, checks=())


def packed_layers():
    layers = {}
    with np.load(FOLDER / "packed.npz") as arrays:
        for key, array in arrays.items():
            layer, part, name = key.split("|")
            layers.setdefault(layer, {}).setdefault(part, {})[name] = array
    return [pytest.param(layer, parts, id=str(index)) for index, (layer, parts) in enumerate(layers.items())]


@pytest.mark.parametrize(("layer", "stored"), packed_layers())
def test_a_packed_layer_has_the_same_bytes_and_gives_the_same_result(layer, stored, device):
    for name, buffer in mixed.pack(layer, **stored["plain"]).items():
        assert np.array_equal(buffer.view(np.uint8), stored["inputs"][name]), name
    kernel = ptxgen.build("MixedGemm", target=runnable("sm_89", device), m=2, layer=layer)
    buffers = kernel.program.declared.buffers
    inputs = {name: array.view(buffers[name].dtype.numpy) for name, array in stored["inputs"].items()}
    assert ptxgen.compare(expected_outputs(kernel, inputs)["y"], stored["outputs"]["y"], 1e-12)
    assert check(kernel.program, inputs, stored["outputs"], kernel.limits, device)


@pytest.mark.parametrize("format", ["q4_k", "q8_0"])
@pytest.mark.torch
def test_a_quantized_linear_loads_its_state_dict(format):
    torch = pytest.importorskip("torch")
    from ptxgen.pytorch import QuantizedLinear

    saved = torch.load(FOLDER / "quantized_linear.pt", weights_only=True)[format]
    layer = QuantizedLinear.from_linear(torch.nn.Linear(256, 5, bias="bias" in saved["state_dict"]), format)
    layer.load_state_dict(saved["state_dict"], strict=True)
    assert ptxgen.compare(layer(saved["x"]).numpy(), saved["y"].numpy(), F16_LIMIT)
