import numpy as np
import pytest

import ptxgen
from ptxgen import Simulator, compare
from ptxgen.checking import F16_LIMIT
from ptxgen.formats import FORMATS

each_engine = pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
UNTOUCHED = 77


def leaves_other_rows_alone(kernel, device, **given):
    inputs = kernel.sample_inputs(**given)
    expected = np.nan_to_num(kernel.reference(**inputs), nan=UNTOUCHED)
    y = ptxgen.to_device(np.full(expected.shape, UNTOUCHED, np.float32), device)
    kernel(**{name: ptxgen.to_device(array, device) for name, array in inputs.items()}, y=y)
    assert compare(y.numpy(), expected, F16_LIMIT)
    return expected


@each_engine
@pytest.mark.parametrize("counts", [[16, 0, 1], [0, 3, 0], [0, 0, 0]], ids=str)
@pytest.mark.parametrize("routing", ["contiguous", "indexed", "masked"])
def test_empty_experts_and_the_last_one(routing, counts, target, device):
    kernel = ptxgen.build(
        "ExpertGemm", m=17, n=64, k=256, experts=3, routing=routing, format="q8_0", target=target
    )
    w = np.ones((3, 64, 8), FORMATS["q8_0"].layout).view(np.uint8)
    if routing == "masked":
        x = np.where(np.arange(17)[:, None] < np.reshape(counts, (3, 1, 1)), np.ones(256, np.float32), np.nan)
        given = {"x": x, "counts": np.int32(counts)}
    else:
        given = {
            "x": np.ones((sum(counts), 256), np.float32),
            "offsets": np.cumsum([0, *counts], dtype=np.int32),
        }
    if routing == "indexed":
        given["indices"] = np.arange(sum(counts), dtype=np.int32)[::-1].copy()
    expected = leaves_other_rows_alone(kernel, device, w=w, **given)
    assert np.count_nonzero(expected == 256) == 64 * sum(counts)


@pytest.mark.parametrize(
    "target, format, config",
    [
        ("sm_90a", "q4_k", "wgmma,tile=8x64x256,swap,stream_k"),
        ("sm_75", "q6_k", "mma,tile=16x32x256,part=16x16"),
    ],
)
@pytest.mark.parametrize(
    "routing, given",
    [
        ("indexed", {"offsets": [2, 21, 5, 22, 2**31 - 1], "indices": [-1, 99, *range(14), *range(14)]}),
        ("masked", {"counts": [-5, 9, 2**31 - 1, 1]}),
    ],
)
def test_no_routing_is_unsafe(routing, given, target, format, config, device):
    options = {"routing": routing, "format": format, "config": config, "epilogue": "swiglu(acc + bias)"}
    kernel = ptxgen.build("ExpertGemm", m=30, n=21, k=512, experts=4, target=target, **options)
    given = {name: np.int32(values) for name, values in given.items()}
    leaves_other_rows_alone(kernel, Simulator(3) if device == "sim" else device, **given)
