"""The names that every later release must keep. Whatever is not listed here may change."""

import importlib
import subprocess
import sys

import pytest

import ptxgen

# Each of these packages lists exactly these names in its `__all__`.
PACKAGES = {
    "ptxgen": """
        KernelType build variants find_variant Kernel TARGETS FORMATS ops epilogue mixed
        Device Gpu Simulator resolve_device native_target
        Program launch TensorMapOf DeviceArray empty to_device Stream Event Graph capture
        Request read_spec export read_export Exported
        Report compare read_ceiling GemmConfig Tuner Tuning assemble find_ptxas
        Builder Family Variant register load_plugin installed_plugins export_kernel testing
        Weight read_gguf shard_rows shard_columns shard_range
        PtxgenError UsageError EmitError UnsupportedError DeviceError SimulatorError
    """,
    "ptxgen.ops": """
        linear embedding gemm moe route linear_route rms_norm layer_norm softmax rope swiglu quantize
        elementwise attention decode_attention cache_write argmax sample warm_up causal_conv1d
        gated_delta_rule top_k log_softmax
    """,
    "ptxgen.epilogue": """
        Epilogue READY_MADE option Tail Term Scalar DeviceScalar PerRow PerColumn Tensor
        exp log softplus sqrt rsqrt minimum maximum clamp select scaled cast add_into derivative backward
        identity relu leaky_relu squared_relu tanh sigmoid silu hardswish gelu gelu_erf
        even odd swiglu geglu sum amax amin logsumexp mean variance
    """,
    "ptxgen.ptx": """
        Builder Value Var Pointer Operand Index
        fma minimum maximum select sqrt rsqrt reciprocal exp2 log2 exp log tanh sigmoid
        pack unpack permute_bytes shuffle shuffle_xor
    """,
    "ptxgen.formats": "FORMATS WeightFormat QuantizedFormat Group",
    "ptxgen.sim": "Simulator Finding Profile",
    "ptxgen.llm": "load Model Tensor Tokenizer Decoder Sampling Plan",
    "ptxgen.mixed": "Layer Computation MixedConfig pack pack_int4 from_gptq from_awq from_checkpoint",
    "ptxgen.pytorch": "QuantizedLinear WeightModule",
    "ptxgen.integrations.transformers": "accelerate from_pretrained",
    "ptxgen.testing": "assert_correct assert_snapshot",
}

# These modules hold more, but only what the docs teach is promised.
MODULES = {
    "ptxgen.dtypes": "DType pred u8 u16 u32 u64 s8 s16 s32 s64 e4m3 e5m2 f16 bf16 f32 f64 f16x2 bf16x2",
    "ptxgen.options": "count real flag choice element_type parsed",
    "ptxgen.expr": "MULTIPROCESSORS ceil_div",
    "ptxgen.checking": "check limit_for f32_limit EXACT F16_LIMIT BF16_LIMIT",
    "ptxgen.runtime.timing": "time_program time_launches copies_needed Copies Timing",
    "ptxgen.formats.fetch": "fetch_words fetch_half",
    "ptxgen.blocks.reduce": "warp_reduce",
    "ptxgen.blocks.vectors": "load_floats store_floats",
    "ptxgen.blocks.mma": "Atom atoms find_atom",
    "ptxgen.blocks.tiles": "load_matrices",
}


NEEDS = {"ptxgen.pytorch": "torch", "ptxgen.integrations.transformers": "transformers"}


def imported(name):
    if name in NEEDS:
        pytest.importorskip(NEEDS[name])
    return importlib.import_module(name)


def each(names):
    return [pytest.param(name, marks=[pytest.mark.torch] * (name in NEEDS)) for name in names]


@pytest.mark.parametrize("package", each(PACKAGES))
def test_a_package_exports_these_names_and_no_others(package):
    assert sorted(imported(package).__all__) == sorted(PACKAGES[package].split())


@pytest.mark.parametrize("module", each(PACKAGES | MODULES))
def test_every_name_resolves(module):
    assert [
        name for name in (PACKAGES | MODULES)[module].split() if not hasattr(imported(module), name)
    ] == []


def test_only_the_public_names_are_imported_lazily():
    assert sorted(" ".join(ptxgen._NAMES_BY_MODULE.values()).split()) == sorted(ptxgen.__all__) == dir(ptxgen)


def test_dotted_names_need_only_a_bare_import():
    names = "ptxgen.checking.check, ptxgen.expr.ceil_div, ptxgen.__version__"
    script = f"import ptxgen; {names}; assert not hasattr(ptxgen, 'nothing')"
    subprocess.run([sys.executable, "-c", script], check=True)


# The other modules that release 0.1.0 named in its README, docs and examples.
DOCUMENTED = ("ptxgen.blocks", "ptxgen.cli")


@pytest.mark.parametrize("module", each([*PACKAGES, *MODULES, *DOCUMENTED]))
def test_each_module_can_be_the_first_that_a_program_imports(module):
    """An import cycle shows only in some orders, so each gets a process of its own."""
    imported(module)
    names = (PACKAGES | MODULES).get(module, "__name__").split()
    subprocess.run([sys.executable, "-c", f"from {module} import {', '.join(names)}"], check=True)
