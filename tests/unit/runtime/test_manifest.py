"""Reading manifests, sound and unsound."""

import contextlib
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ptxgen.errors import PtxgenError, UsageError
from ptxgen.runtime import Program
from tests.unit.runtime import kernels

BIAS = np.arange(kernels.WIDTH, dtype=np.float32)


def changed(path, value):
    manifest = place = json.loads(json.dumps(kernels.affine_manifest()))
    for step in path[:-1]:
        place = place[step]
    place[path[-1]] = value
    return manifest


def nested(depth):
    tree = 1
    for _ in range(depth):
        tree = {"op": "add", "args": [tree, 0]}
    return tree


X, LAUNCH = ("arguments", 2), ("launches", 0)
FAULTS = {
    "format version 2; this ptxgen reads 1": (("version",), 2),
    'needs "version" to be an integer': (("version",), None),
    "unknown target 'sm_91'": (("target",), "sm_91"),
    '"launches" to be a list of 1 or more': (("launches",), []),
    "argument 2 of the manifest must be a JSON object": (X, "x"),
    "argument 'x' needs \"kind\" to be one of": ((*X, "kind"), "array"),
    '"strides" to be a list of 2 items': ((*X, "strides"), [1]),
    "argument name 'bias' is taken": ((*X, "name"), "bias"),
    "argument name 'device' is taken": ((*X, "name"), "device"),
    "sizes use 'scale', which is not an integer": ((*X, "shape", 1), {"arg": "scale"}),
    "refers to a buffer 'z'": ((*X, "may_alias"), ["z"]),
    "arguments are not the parameters of affine": ((*X, "offset"), 12),
    "in 32 bytes": (("parameter_bytes",), 32),
    "unknown entry 'afine'": ((*LAUNCH, "entry"), "afine"),
    "is not a size expression": ((*LAUNCH, "grid", 0), {"op": "pow", "args": [1, 2]}),
    "device's 'warps', which is not a count": ((*LAUNCH, "grid", 0), {"device": "warps"}),
    "nested too deeply": ((*LAUNCH, "grid", 0), nested(5000)),
    "divides by zero": ((*LAUNCH, "grid", 0), {"op": "div", "args": [1, 0]}),
    "3 integers of at least 1": ((*LAUNCH, "block", 0), 0),
    "a block holds 1 to 1024 threads": ((*LAUNCH, "block", 0), 2048),
}


@pytest.mark.parametrize("message", FAULTS)
def test_faults_are_named(message):
    with pytest.raises(UsageError, match=message):
        Program(kernels.affine_text(), changed(*FAULTS[message]))(x=BIAS, bias=BIAS, device="sim")


def test_whole_numbers_may_have_a_point():
    for path, value in ((("version",), 1.0), ((*X, "alignment"), 4.0)):
        assert Program(kernels.affine_text(), changed(path, value))(x=BIAS, bias=BIAS, device="sim")[1] == 3


def test_text_saved_on_windows():
    text = "\ufeff" + kernels.affine_text().replace("\n", "\r\n")
    assert Program(text, kernels.affine_manifest())(x=BIAS, bias=BIAS, device="sim")[1] == 3


def test_the_host_pads_rows_to_a_stride_that_the_kernel_takes(device):
    program = Program(kernels.affine_text(), changed(("arguments", 1, "multiple_of"), 48))
    x = np.stack([BIAS, -BIAS])
    np.testing.assert_array_equal(program(x=x, bias=BIAS, device=device), 2 * x + BIAS)


@pytest.mark.parametrize(
    ("kind", "value", "bits"), [("f16", 1.0, 0x3C00), ("bf16", 1, 0x3F80), ("s16", -2, 0xFFFE), ("u16", 7, 7)]
)
def test_narrow_scalars(device, kind, value, bits):
    text = kernels.store("%r0", [".b16 value"], "ld.param.u16 %h0, [value]; cvt.u32.u16 %r0, %h0;")
    scalar = {"name": "value", "kind": "scalar", "type": kind, "offset": 8}
    arguments = [kernels.buffer("y", 0, [1], [1], "out", dtype="u32"), scalar]
    launch = {"entry": "store", "grid": [1, 1, 1], "block": [1, 1, 1]}
    assert Program(text, kernels.manifest("Echo", arguments, 10, launch))(value=value, device=device) == bits


def paths(tree, path=()):
    children = tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, list) else ()
    for step, child in children:
        yield (*path, step)
        yield from paths(child, (*path, step))


ODD = [
    None,
    True,
    -1,
    0,
    3,
    2**70,
    1.5,
    "",
    "x",
    "rows",
    "f16",
    "size",
    "workspace",
    "tensor_map",
    [],
    [1],
    {},
]
ODD += [{"arg": "x_stride"}, {"device": "resident_clusters"}, [[]], float("nan")]


@settings(max_examples=500)
@given(st.sampled_from(list(paths(kernels.affine_manifest()))), st.sampled_from(ODD))
def test_no_damage_raises_anything_but_our_own_errors(path, value):
    with contextlib.suppress(PtxgenError):
        Program(kernels.affine_text(), changed(path, value)).bind(x=BIAS, bias=BIAS, device="sim")
