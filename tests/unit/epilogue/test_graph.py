"""Tracing, spelling and refusing: all that needs no kernel."""

import inspect
import math
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ptxgen
from ptxgen import UsageError
from ptxgen import epilogue as ep
from ptxgen.dtypes import f16, f32
from tests.unit.epilogue.graphs import random_epilogue


def fused(acc, bias: ep.PerColumn, gain: ep.PerRow[f32], skip: "ep.Tensor[f16]"):
    h = ep.relu(acc * gain + bias)
    return {"y": h + skip, "total": ep.sum(h * h, axis=1)}


def test_a_function_and_its_expression_are_one_epilogue():
    text = (
        "\ufeff gain: PerRow[float32]\r\n skip: Tensor[f16]\r\n"
        "{'y': ReLU(acc*gain + bias) + skip, 'total': sum(relu(acc*gain + bias) ** 2)}\r\n"
    )
    assert {ep.Epilogue(fused), ep.Epilogue(text)} == {ep.Epilogue(fused)}
    assert str(ep.Epilogue(fused)) == (
        "gain: PerRow[f32]; skip: Tensor[f16]; _1 = relu(acc * gain + bias); "
        "dict(y=_1 + skip, total=sum(_1 * _1, axis=1))"
    )


@pytest.mark.parametrize(
    ("source", "text"),
    [
        (None, "acc"),
        (ep.gelu, "gelu(acc)"),
        ("Bias-GELU", "gelu(acc + bias)"),
        ("acc-bias", "acc - bias"),
        ("swiglu", "silu(gate) * up"),
        (lambda gate, up: ep.silu(gate) * up, "silu(gate) * up"),
        (lambda x, limit=6: ep.minimum(np.float32(2) * x, limit), "minimum(2 * acc, 6)"),
        ("acc - (bias - 1e-5) / -(acc * -inf)", "acc - (bias - 1e-05) / -(acc * -inf)"),
    ],
)
def test_spellings(source, text):
    assert str(ep.Epilogue(source)) == text


@given(
    st.builds(random_epilogue, st.integers(0, 10**6)) | st.sampled_from(list(ep.READY_MADE)).map(ep.Epilogue)
)
def test_the_spelling_gives_the_same_graph_back(epilogue):
    again = ep.Epilogue(str(epilogue))
    assert [id(term) for term in again.graph.terms] == [id(term) for term in epilogue.graph.terms]
    assert pickle.loads(pickle.dumps(epilogue)) == epilogue


def test_a_shared_value_is_computed_once():
    def exponentials(expression):
        return ptxgen.build("Elementwise", n=1, epilogue=expression).ptx.count("ex2.")

    assert exponentials("silu(acc)") == 1
    assert exponentials("dict(y=silu(acc) * silu(acc) + sigmoid(acc), dx=derivative(silu(acc)))") == 1


def test_renaming_and_typing():
    epilogue = ep.Epilogue("bias_residual").renamed(y="q", bias="bias_q").typed(bias=f16, residual=f32, q=f16)
    assert (
        str(epilogue)
        == "bias_q: PerColumn; residual: Tensor[f32]; dict(q=cast(acc + bias_q + residual, f16))"
    )


def test_the_reference_broadcasts_by_kind_even_where_m_is_n():
    inputs = {"gain": [1, 10], "bias": [100, 200], "skip": np.eye(2)}
    out = ep.Epilogue(fused).reference(np.array([[1, 2], [3, -40]]), inputs)
    assert out["y"].tolist() == [[102, 202], [130, 1]]
    assert out["total"].tolist() == [101**2 + 202**2, 130**2]


def branches(acc):
    return acc if acc > 0 else 0  # here


def centres(acc):
    mean = ep.mean(acc, axis=1)
    return acc - mean  # here


def mixes_widths(acc):
    gated = ep.swiglu(acc)
    return gated + acc  # here


def calls_math(acc):
    doubled = acc * 2
    return math.exp(doubled)  # here


def calls_numpy(acc):
    return np.tanh(acc)  # here


def captures_an_array(acc):
    return acc * np.ones(4)  # here


def leaves_a_kind_out(acc, gain):  # here
    return acc * gain


def leaves_an_input_unused(acc, gain: ep.PerRow):  # here
    return acc


def returns_a_tuple(acc):  # here
    return acc, acc


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (branches, "use `select`"),
        (centres, "nothing can be fused after it"),
        (mixes_widths, "half the accumulator's columns"),
        (calls_math, "cannot be fused"),
        (calls_numpy, "cannot be fused"),
        (captures_an_array, "annotated parameter"),
        (leaves_a_kind_out, "`gain` is not declared"),
        (leaves_an_input_unused, "never used"),
        (returns_a_tuple, "dict of values"),
    ],
)
def test_a_mistake_is_refused_at_its_line(function, cause):
    lines, first = inspect.getsourcelines(function)
    line = first + next(i for i, text in enumerate(lines) if "# here" in text)
    with pytest.raises(UsageError, match=rf"test_graph\.py:{line}: .*{cause}"):
        ep.Epilogue(function)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        ("gelu(acc", "not an expression"),
        ("acc\0", "not an expression"),
        ("gleu(acc)", "Did you mean gelu"),
        ("bias_gleu", "Did you mean bias_gelu"),
        ("gelu(acc, 1)", "takes x"),
        ("acc * gain", "`gain` is not declared"),
        ("gain: Row; acc * gain", "the kinds are"),
        ("gain: PerRow[f64]; acc * gain", "not f64"),
        ("gain: Scalar[f16]; acc * gain", "always as f32"),
        ("print(acc)", "unknown function"),
        ("acc.real", "holds only"),
        ("[acc][0]", "holds only"),
        ("import math; acc", "may come before"),
        ("h = acc", "end with its result"),
        ("h = acc; h = h + 1; h", "defined twice"),
        ("acc > 0", "not a number"),
        ("select(acc, 1, 2)", "take comparisons"),
        ("acc ** 9 ** 9 ** 9", "whole number from 1 to 8"),
        ("acc * 1e39", "f32 can hold"),
        ("acc * " + "9" * 400, "f32 can hold"),
        ("sum(acc, axis=2)", "`axis` is 1"),
        ("add_into(acc) + 1", "last step"),
        ("derivative(acc)", "call of an activation"),
        ("swiglu(swiglu(acc))", "paired already"),
        ("swiglu(acc + bias) + bias", "before and after"),
        ("dict(bias=acc + bias)", "names two things"),
        ("dict(y=acc, y=-acc)", "one name"),
        ("{'y; ret': acc}", "cannot name"),
        ("dict(stream=acc)", "reserved"),
        ("dict()", "needs an output"),
        ("relu(" * 70 + "acc" + ")" * 70, "64 operations deep"),
        ("acc" + "+1" * 8000, "64 operations deep"),
        ("-" * 16000 + "acc", "64 operations deep"),
        ("dict(" + ",".join(f"y{i}=acc" + f"*{i}.5" * 40 for i in range(8)) + ")", "256 values"),
        ("acc + " * 6000 + "1", "32768 characters"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_a_bad_expression_is_refused(text, cause):
    with pytest.raises(UsageError, match=cause):
        ep.Epilogue(text)


def test_a_kernel_refuses_what_it_cannot_fuse():
    with pytest.raises(UsageError, match=r"test_graph\.py:\d+: a gated epilogue pairs the columns"):
        ptxgen.build("Elementwise", n=7, epilogue="swiglu")
    with pytest.raises(UsageError, match="argument `batch_size` of its own"):
        ptxgen.build("Elementwise", epilogue="dict(batch_size=acc)")
    with pytest.raises(UsageError, match="sm_89"):
        ptxgen.build("Elementwise", epilogue="cast(acc, e4m3)", target="sm_80")
