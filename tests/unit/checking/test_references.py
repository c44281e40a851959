"""`reference` and `verify` take what a call takes, and refuse what it refuses."""

import numpy as np
import pytest

import ptxgen

NORM = ptxgen.build("FusedResidualRmsNorm", hidden_size=8)
ROWS, GAMMA = np.ones((2, 8), np.float32), np.ones(8, np.float32)
GOOD = {"x": ROWS, "residual": ROWS, "gamma": GAMMA}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"residual": ROWS[:1]}, "residual must have shape"),
        ({"residual": np.ones((3, 8))}, "residual must have shape"),
        ({"gamma": GAMMA[:4]}, "gamma must have shape"),
        ({"x": ROWS + 1j}, "x must hold float32, not complex"),
        ({"x": ROWS.astype(str)}, "x must hold float32"),
        ({"x": [[1], [1, 2]]}, "needs x as a numpy array"),
        ({"x": None}, "needs x"),
        ({"gama": GAMMA}, "Did you mean gamma"),
    ],
)
def test_a_reference_refuses_bad_arrays(change, cause):
    with pytest.raises(ptxgen.UsageError, match=cause):
        NORM.reference(**GOOD | change)


def test_a_reference_refuses_fractions_for_integers():
    with pytest.raises(ptxgen.UsageError, match="position must be an integer"):
        ptxgen.build("Rope", num_heads=2, head_dim=8).reference(x=ROWS, position=1.5)
    with pytest.raises(ptxgen.UsageError, match="ids must hold int32"):
        ptxgen.build("Embedding", k=8, n=2, format="f32").reference(ids=np.array([0.5]), w=ROWS)


def test_a_reference_takes_any_spelling_any_float_and_a_given_output():
    result = NORM.reference(X=ROWS.astype(np.float64), residual=ROWS, Gamma=GAMMA, residual_out=ROWS)
    assert result.residual_out.tolist() == [[2] * 8] * 2
    assert NORM.reference(x=ROWS[0], residual=ROWS[0], gamma=GAMMA).y.shape == (8,)


def test_verify_draws_the_other_inputs_to_fit_a_single_row():
    assert NORM.verify("sim", x=ROWS[0])


@pytest.mark.parametrize("given", [{"seed": -1}, {"seed": "a"}, {"rows": -1}, {"rows": "a"}, {"x": [1, 2]}])
def test_verify_refuses_bad_arguments(given):
    with pytest.raises(ptxgen.UsageError):
        NORM.verify("sim", **given)
