"""Reading manifests, sound and unsound."""

import contextlib
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ptxgen.dtypes import f32, s32
from ptxgen.errors import PtxgenError, UsageError
from ptxgen.runtime import Program
from ptxgen.runtime.manifest_reader import parse_manifest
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
    "a list of 3 integers": ((*LAUNCH, "block", 0), "32"),
    "unknown dtype 'f33'": ((*X, "type"), "f33"),
    '"alignment" to be an integer from 1 to 256': ((*X, "alignment"), 0),
    "a block holds 1 to 1024 threads": ((*LAUNCH, "block", 0), 2048),
}


@pytest.mark.parametrize("message", FAULTS)
def test_faults_are_named(message):
    with pytest.raises(UsageError, match=message):
        Program(kernels.affine_text(), changed(*FAULTS[message]))(x=BIAS, bias=BIAS, device="sim")


def test_whole_numbers_may_have_a_point():
    manifest = changed((*LAUNCH, "grid", 0), {"op": "mul", "args": [kernels.ROWS, 1]})
    manifest = json.loads(json.dumps(manifest), parse_int=float)
    assert Program(kernels.affine_text(), manifest)(x=BIAS, bias=BIAS, device="sim")[1] == 3


ROWS, SCALE = ("arguments", 0), ("arguments", 5)


@pytest.mark.parametrize(
    ("path", "value", "field", "meaning"),
    [
        (ROWS, {"max": None}, "high", 2**32 - 1),
        (ROWS, {"max": 70.5}, "high", 70.5),
        (ROWS, {"min": 2}, "low", 2),
        (ROWS, {"default": 3}, "default", 3),
        (ROWS, {"type": "s32"}, "dtype", s32),
        (SCALE, {"type": "s32", "default": 4, "multiple_of": 4}, "multiple_of", 4),
        (SCALE, {"name": "_scale.0"}, "name", "_scale.0"),
        (X, {"type": "float32"}, "dtype", f32),
        (X, {"type": "F32"}, "dtype", f32),
        (X, {"alignment": 48}, "alignment", 48),
    ],
)
def test_arguments_as_people_write_them(path, value, field, meaning):
    """The first release read all of these, though ptxgen writes none of them."""
    fields = kernels.affine_manifest()["arguments"][path[1]] | value
    manifest = changed(path, {key: value for key, value in fields.items() if value is not None})
    argument = Program(kernels.affine_text(), manifest).declared.arguments[path[1]]
    assert getattr(argument, field) == meaning


def test_a_sparse_manifest_launches(device):
    manifest = changed(("target",), "SM75")
    manifest["arguments"][0] = {"name": "rows", "kind": "size", "type": "int32", "offset": 0, "min": 2}
    program, x = Program(kernels.affine_text(), manifest), np.stack([BIAS, -BIAS])
    np.testing.assert_array_equal(program(x=x, bias=BIAS, device=device), 2 * x + BIAS)
    with pytest.raises(UsageError, match="rows"):
        program(x=x[:1], bias=BIAS, device=device)


@pytest.mark.parametrize("swizzle", [{}, {"swizzle": False}])
def test_a_tensor_map_may_say_in_any_way_that_it_has_no_swizzle(swizzle):
    manifest = kernels.affine_manifest()
    axes = {"dims": [kernels.WIDTH], "strides": [], "box": [kernels.WIDTH], **swizzle}
    tiling = {"name": "map", "kind": "tensor_map", "offset": 64, "buffer": "bias", "type": "f32", **axes}
    manifest["arguments"].append(tiling)
    assert parse_manifest(manifest).arguments[-1].swizzle == 0


def test_an_impossible_block_is_refused_only_at_a_launch():
    program = Program(kernels.affine_text(), changed((*LAUNCH, "block", 0), 0))
    with pytest.raises(UsageError, match="block"):
        program(x=BIAS, bias=BIAS, device="sim")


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
