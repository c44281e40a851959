"""Exports into one folder at the same time."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module

import pytest

import ptxgen

SILU = ptxgen.find_variant("Silu")


def requests(sizes):
    return [ptxgen.Request(SILU, {"n": n}, "sm_80", f"silu-{n}") for n in sizes]


@pytest.mark.parametrize("other", [(4, 5), (5, 6, 7)], ids=["the same spec", "another"])
def test_both_succeed_and_the_folder_is_one_of_theirs(other, tmp_path, monkeypatch):
    ptxgen.export(requests((1, 2, 3)), tmp_path)
    module, both_have_looked = import_module("ptxgen.registry.export.folder"), threading.Barrier(2)
    apply = module.apply_changes

    def apply_at_the_worst_time(changes):
        with suppress(threading.BrokenBarrierError):
            both_have_looked.wait(timeout=0.5)
        apply(changes)

    monkeypatch.setattr(module, "apply_changes", apply_at_the_worst_time)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(ptxgen.export, [requests((4, 5)), requests(other)], [tmp_path] * 2))
    listed = ptxgen.read_export(tmp_path)
    assert tuple(item.manifest["parameters"]["n"] for item in listed) in ((4, 5), other)
    assert set(tmp_path.iterdir()) == {tmp_path / "manifest.json", *(item.path for item in listed)}
    assert not any(item.edited for item in listed)
