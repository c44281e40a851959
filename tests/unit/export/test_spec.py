"""Reading specs, as people write and save them."""

import codecs
import contextlib
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ptxgen

PLAIN = """\
version: 1
targets: [sm_80, sm_90a]
kernels:
  - {kernel: RmsNorm, hidden_size: 896, epsilon: 1.0e-5}  # café
  - kernel: Q4KGemv
    id: down
    k: [256, 512]
    n: 10
"""


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "spec.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return ptxgen.read_spec(tmp_path / "spec.yaml")

    return read


def test_a_spec_gives_each_kernel_for_each_target(read):
    assert [(r.id, r.target, r.variant.name, r.options) for r in read(PLAIN)] == [
        (name, target, kernel, options)
        for name, kernel, options in [
            ("rms_norm-hidden_size_896-epsilon_1e-05", "RmsNorm", {"hidden_size": 896, "epsilon": 1e-5}),
            ("down-k_256", "Q4KGemv", {"k": 256, "n": 10}),
            ("down-k_512", "Q4KGemv", {"k": 512, "n": 10}),
        ]
        for target in ("sm_80", "sm_90a")
    ]


@pytest.mark.parametrize(
    "saved",
    [
        PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r"),
        codecs.BOM_UTF8 + PLAIN.encode(),
        PLAIN.encode("utf-16"),
        PLAIN.encode("cp1252"),
        PLAIN.upper().replace("DOWN", "down"),
        PLAIN.replace("hidden_size", "Hidden-Size").replace("RmsNorm", "rms-norm"),
        PLAIN.replace("1.0e-5", "1e-5"),
        PLAIN.replace("n: 10", "n: 010"),
        PLAIN.replace("n: 10", 'n: "10"'),
        PLAIN.replace("    ", "\N{NO-BREAK SPACE}" * 4),
        PLAIN.replace("hidden_size: 896, epsilon: 1.0e-5", "epsilon: 0.00001, hidden_size: 896"),
        PLAIN.replace("version: 1\n", "---\n").rstrip(),
    ],
)
def test_a_spec_reads_the_same_however_it_was_saved(read, saved):
    assert read(saved) == read(PLAIN)


def test_defaults_and_short_forms(read):
    requests = read("kernels:\n- silu\n- {kernel: [silu, gelu], id: act, n: 8, target: sm_75}")
    assert [(r.id, r.target) for r in requests] == [
        ("silu", "sm_80"),
        ("act-silu", "sm_75"),
        ("act-gelu", "sm_75"),
    ]


def test_merged_keys_lose_to_an_entrys_own(read):
    _, second = read("kernels:\n- &first {kernel: q4k-gemv, k: 256, n: 1}\n- {<<: *first, n: 2}")
    assert second.options == {"k": 256, "n": 2}


def test_overlapping_sweeps_give_each_kernel_once(read):
    requests = read("kernels:\n- {kernel: silu, n: [1, 2, 2]}\n- {kernel: Silu, n: [2, 3]}")
    assert [request.options["n"] for request in requests] == [1, 2, 3]


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("kernels:\n- silu\n- rms-nrom", 3, "Did you mean RmsNorm"),
        ("kernels:\n- kernel: rms-norm\n  hiden_size: 4", 3, "Did you mean hidden_size"),
        ("kernels:\n- kernel: silu\n  n:\n  - 4\n  - four", 5, "n: expected a whole number"),
        ("kernels:\n- kernel: silu\n  n: 4,096", 3, "expected a whole number"),
        ("kernels:\n- kernel: silu\n  n:", 3, "n has no value"),
        ("kernels:\n- {kernel: silu, n: []}", 2, "n has no value"),
        ("kernels:\n- {kernel: silu, n: [[1]]}", 2, "not a list"),
        ("kernels:\n- kernel: silu\n  n: 1\n  n: 2", 4, "n is given twice"),
        ("kernels:\n- kernel: silu\n  n: 1\n  N: 2", 4, "n is given twice"),
        ("kernels:\n- {n: 1}", 2, "needs `kernel:`"),
        ("kernels:\n- {kernel: q4k-gemv, k: 896}", 2, "256"),
        ("kernels:\n- {kernel: silu, id: a}\n- {kernel: gelu, id: A}", 3, "is taken by Silu, at .*:2"),
        ("kernels:\n- {kernel: silu, id: ../up}", 2, "cannot name a file"),
        ("kernels:\n- {kernel: silu, id: NUL}", 2, "cannot name a file"),
        ("kernels:\n\t- silu", 2, "not tabs"),
        ("kernels: [silu\ntargets: sm_80\n", 2, "not YAML"),
        ("kernels: [silu]\n---\nkernels: [gelu]", 2, "single document"),
        ("kernels: [silu]\ntargets: [sm_81]", 2, "unknown target"),
        ("kernel: silu", 1, "Did you mean kernels"),
        ("kernels:", 1, "has no value"),
        ("- silu", 1, "expected a spec"),
        ("new_key: 1\nversion: 2", 2, "reads version 1, not 2"),
        ("kernels:\n- &a {<<: *a}", 2, "circle"),
        ("kernels: [!!python/name:os.getcwd '']", 1, "unknown kernel"),
    ],
)
def test_a_wrong_spec_gets_its_file_line_and_cause(read, text, line, cause):
    with pytest.raises(ptxgen.UsageError, match=f"spec.yaml:{line}: .*{cause}") as caught:
        [request.build() for request in read(text)]
    assert str(caught.value).count(f"spec.yaml:{line}:") == 1


MANY = str(list(range(1, 102)))
LISTS = "".join(f"- &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12))
MERGES = "".join(f"- &a{i + 1} {{<<: [{f'*a{i}, ' * 9}]}}\n" for i in range(40))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"kernels: [{{kernel: q4k-gemv, k: {MANY}, n: {MANY}}}]", "10,000 kernels"),
        (f"kernels: [&a {{kernel: silu, n: {MANY}}}{', *a' * 5000}]", "10,000 kernels"),
        ("kernels: [silu]\n" + "#" * (1 << 20), "larger than"),
        ("kernels: " + "[" * 500_000, "nest"),
        ("- " * 500_000, "nest"),
        (f"kernels:\n- &a0 silu\n{LISTS}", "expected a kernel"),
        (f"kernels:\n- &a0 {{kernel: nothing}}\n{MERGES}", "unknown kernel"),
        ("", "empty"),
        ("\0\0\0", "not a text file"),
    ],
    ids=["sweep", "aliases", "bytes", "brackets", "dashes", "list bomb", "merge bomb", "empty", "binary"],
)
def test_too_much_or_nothing_is_refused_at_once(read, text, cause):
    start = time.process_time()
    with pytest.raises(ptxgen.UsageError, match=cause):
        read(text)
    assert time.process_time() - start < 2


def test_a_sweep_may_reach_the_limit(read):
    hundred = list(range(1, 101))
    assert len(read(f"kernels: [{{kernel: rms-norm, hidden_size: {hundred}, epsilon: {hundred}}}]")) == 10_000


def test_a_missing_file_is_named(tmp_path):
    for path in (tmp_path / "nothing.yaml", tmp_path):
        with pytest.raises(ptxgen.UsageError, match=f"cannot read {path}"):
            ptxgen.read_spec(path)


@given(st.integers(0, len(PLAIN)), st.integers(0, 9), st.text(":-[]{},&*<!?|#'\n \t1é", max_size=4))
def test_a_damaged_spec_raises_nothing_but_a_usage_error(tmp_path_factory, at, cut, inserted):
    path = tmp_path_factory.getbasetemp() / "damaged.yaml"
    path.write_text(PLAIN[:at] + inserted + PLAIN[at + cut :], "utf-8")
    with contextlib.suppress(ptxgen.UsageError):
        assert ptxgen.read_spec(path)
