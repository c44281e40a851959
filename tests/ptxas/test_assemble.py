"""What we read from ptxas."""

import pytest

from ptxgen.checking import ptxas
from ptxgen.checking.ptxas import AssemblyError, assemble
from tests.unit.runtime import kernels


def crowded(count):
    """Holds `count` values at once, in 24 registers."""
    loads = "".join(f"ld.volatile.global.u32 %v{i}, [%d0+{4 * i}];\n" for i in range(count))
    stores = "".join(f"st.volatile.global.u32 [%d0+{4 * i}], %v{count - 1 - i};\n" for i in range(count))
    body = f".reg .b32 %v<{count}>; ld.param.u64 %d0, [y];\n{loads}{stores}"
    return kernels.entry(f"crowd{count}", [".u64 y"], body).replace(")\n{", ")\n.maxnreg 24\n{")


def test_resources_of_each_entry():
    assembly = assemble(kernels.module(crowded(4), crowded(64)), "sm_80")
    few, many = assembly.entries["crowd4"], assembly.entries["crowd64"]
    assert assembly.cubin.startswith(b"\x7fELF") and not assembly.warnings
    assert 4 < few.registers < many.registers == 24
    assert few.spill_bytes == few.stack_bytes == 0 and many.spill_bytes >= many.stack_bytes >= 4 * 40
    assert assemble(kernels.TILE, "SM_90A").entries["tile"].shared_bytes >= 136


def test_warnings_are_kept():
    assert (
        "24" in assemble(kernels.module(crowded(4).replace("maxnreg 24", "maxnreg 8")), "sm_80").warnings[0]
    )


def test_an_error_quotes_its_line():
    with pytest.raises(AssemblyError, match=r"\n    bogus\.f32 %f3"):
        assemble(kernels.affine_text().replace("fma.rn", "bogus"), "sm_80")


def test_without_ptxas(monkeypatch, tmp_path):
    monkeypatch.setattr(ptxas, "_search_paths", lambda: [tmp_path])
    with pytest.raises(AssemblyError, match="pip install nvidia-cuda-nvcc"):
        assemble(kernels.affine_text(), "sm_80")
