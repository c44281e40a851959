import dataclasses
import json

import pytest

from ptxgen import UsageError
from ptxgen.mixed import Layer
from ptxgen.registry.matmul.config import GemmConfig
from ptxgen.registry.matmul.variants.mixed import Computation, MixedConfig
from tests.unit.matmul.mixed_cases import SCHEMES, build

EXAMPLES = [
    *(Layer.parse(f"n=96,k=640,experts=4,{scheme}") for scheme in SCHEMES.values()),
    Layer(),
    Computation(),
    Computation("masked", f16_sums=True, batch_invariant=True),
    MixedConfig.parse("mma,tile=64x128x64,part=32x32,stages=4,stream_k,blocks=2"),
    MixedConfig(GemmConfig("wgmma", 128, 128, 128, cluster_n=2, swap=True)),
]


@pytest.mark.parametrize("settings", EXAMPLES, ids=str)
def test_round_trips(settings):
    for form in (settings.to_json(), json.loads(settings.to_json()), str(settings)):
        assert {type(settings).parse(form)} == {settings}
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(settings, dataclasses.fields(settings)[0].name, 1)


def test_text_as_people_save_it():
    layer = Layer(n=1000, x_group=64, activations="int8", bias=True)
    assert Layer.parse("N = 1e3, X-Group=64\r\nactivations=INT8 bias") == layer
    assert (
        Layer.parse("\ufeff" + json.dumps(json.loads(layer.to_json()), indent=2).replace("\n", "\r\n"))
        == layer
    )


def test_a_kernel_is_rebuilt_from_its_parameters():
    kernel = build(Layer(n=32, k=128), GemmConfig("mma", 16, 32, 64, 2, 16, 16), m=3)
    assert build(**json.loads(json.dumps(kernel.parameters))).ptx == kernel.ptx


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ("weights=e4m3,activations=int8", "int8 activations take int4 or int8"),
        ("weights=int8,activations=int4", "int4 activations take int4"),
        ("weights=e2m1,activations=e4m3,group=16", "power of two from 32"),
        ("group=96", "power of two"),
        ("x_group=128", "have no scales"),
        ("activations=int4,k=33", "must be even"),
        ("weights=e2m1,zeros=int8", "for integer weights"),
        ("scales=none,group=128", "cannot be none"),
        ("scales=uint8", "need tensor_scale"),
        ("weights=int8,activations=int8,k=131072", "could overflow"),
        ("grup=128", "Did you mean group"),
        ("n=1,N=2", "given twice"),
        ("n", "whole number"),
        ('{"n": 1', "not valid JSON"),
        ('{"n": [1]}', "whole number"),
        (7, "expected a Layer"),
    ],
)
def test_refusals_give_their_reason(given, reason):
    with pytest.raises(UsageError, match=reason):
        Layer.parse(given)
