from pathlib import Path

import ptxgen
from ptxgen.testing import assert_correct, assert_snapshot


def test_the_numbers():
    assert_correct(ptxgen.build("UnitRows", dim=77))


def test_the_text():
    assert_snapshot(ptxgen.build("UnitRows"), Path(__file__).with_name("unit_rows.ptx"))
