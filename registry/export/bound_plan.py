"""A model's plan, bound to its kernels' manifests: where each weight lies, and each argument of each step.

Sizes stay expressions in the rows of a chunk and the context, which the C program gives at run time.
"""

import bisect
import json
import math
import os
import zlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from ptxgen.dtypes import Array, DType, parse_dtype
from ptxgen.errors import UsageError
from ptxgen.expr import Expr, Size, evaluate
from ptxgen.runtime.manifest import Buffer, Manifest

ROWS, CONTEXT = Expr("arg", "rows"), Expr("arg", "context")

HOST_BUFFERS = {
    "tokens": "s32", "positions": "s32", "offsets": "s32", "length": "s64",
    "temperature": "f32", "top_k": "s32", "top_p": "f32", "seed": "s64", "logits": "f32",
}  # fmt: skip
"""The buffers that `model.h` writes or reads, in the order of its enum."""

_VERSIONS = (1, 2, 3)
_SAMPLE_BYTES = 4096
"""Only so many bytes of each tensor are checksummed, here and in `model.h`. All would take minutes."""


class StoredTensor(Protocol):
    @property
    def data(self) -> Array: ...
    @property
    def offset(self) -> int | None: ...


class StoredModel(Protocol):
    @property
    def path(self) -> Path | None: ...
    @property
    def metadata(self) -> Mapping[str, Any]: ...
    @property
    def tensors(self) -> Mapping[str, StoredTensor]: ...
    @property
    def stop(self) -> Collection[int]: ...


class ModelPlan(Protocol):
    """What an export needs of an `llm.Plan`, which is in a higher layer."""

    @property
    def model(self) -> StoredModel: ...
    def to_json(self) -> str: ...


class PlanWeight(NamedTuple):
    data: Array
    offset: int | None
    """Its offset in the GGUF file. With None it is not stored there in this form, so the header holds it."""

    @property
    def crc(self) -> int:
        return zlib.crc32(self.data.reshape(-1).view(np.uint8)[:_SAMPLE_BYTES].tobytes())


class PlanArray(NamedTuple):
    """A weight, a buffer or a view of one, as the kernels address it."""

    of: str
    dtype: DType
    shape: tuple[Size, ...]
    strides: tuple[Size, ...] | None = None
    """The strides in elements, or None if the array is contiguous."""
    offset: Size = 0
    """The offset in bytes from the start of the weight or buffer that `of` names."""

    def viewed(self, view: Mapping[str, Any]) -> "PlanArray":
        shape = list(_symbolic(view["shape"]) if view["shape"] else self.shape)
        if not (view["cut"] or view["swapped"]):
            return self._replace(shape=tuple(shape))
        strides, (axis, start, stop) = list(_dense_strides(tuple(shape))), view["cut"] or (0, 0, None)
        offset = _product((start, self.dtype.bytes, strides[axis]))
        if stop:
            shape[axis] = stop - start
        if view["swapped"]:
            shape[:2], strides[:2] = shape[1::-1], strides[1::-1]
        return self._replace(shape=tuple(shape), strides=tuple(strides), offset=offset)

    @property
    def bytes(self) -> Size:
        return _product((self.dtype.bytes, *self.shape))


class BoundStep(NamedTuple):
    kernel: str
    manifest: Manifest
    arrays: Mapping[str, PlanArray]
    """The array that each of the kernel's buffers gets."""
    scalars: Mapping[str, Size | float]


class BoundPlan:
    """A plan with every step's arguments resolved. `targets` has each target's manifests, by kernel id."""

    def __init__(self, plan: ModelPlan, targets: Mapping[str, Mapping[str, Manifest]]) -> None:
        model, document = plan.model, json.loads(plan.to_json())
        if document["version"] not in _VERSIONS:
            raise UsageError(f"a C header cannot run a plan of version {document['version']}.")
        if not targets:
            raise UsageError("the export lacks the plan's kernels. Give it `plan.kernels.values()`.")
        self.chunk: int = document["prefill"]["most_rows"]
        self.stop = sorted(model.stop)
        self.name = str(model.metadata.get("general.name") or "the model")
        self.weights = _weights(document, model)
        self.file_bytes, self.metadata_bytes, self.metadata_crc = _identify(model)
        self.buffers = _buffers(document)
        self.vocabulary = _product(self.buffers["logits"].shape)
        self._arrays = self.buffers | {
            name: PlanArray(name, parse_dtype(weight.data.dtype), weight.data.shape)
            for name, weight in self.weights.items()
        }
        self._arrays |= {
            name: self._arrays[view["of"]].viewed(view) for name, view in document.get("views", {}).items()
        }
        self.states: list[str] = document.get("states", [])
        self.prefill, self.decode = (
            {
                target: list(self._bind(document[phase], target, kernels))
                for target, kernels in targets.items()
            }
            for phase in ("prefill", "decode")
        )
        self._check_inputs()
        self.max_context = self._max_context(document["most_context"])

    def _bind(
        self, phase: Mapping[str, Any], target: str, kernels: Mapping[str, Manifest]
    ) -> Iterator[BoundStep]:
        for step in phase["steps"]:
            id, arrays = step["kernel"], step["arguments"]
            if id not in kernels:
                raise UsageError(f"the plan runs {id}, which the export lacks for {target}. Add it.")
            given = {argument: self._arrays[name] for argument, name in arrays.items()}
            scalars = _scalars(id, kernels[id], given, phase["most_rows"])
            yield BoundStep(id, kernels[id], given, scalars)

    def _steps(self) -> list[BoundStep]:
        return [step for phase in (self.prefill, self.decode) for steps in phase.values() for step in steps]

    def _check_inputs(self) -> None:
        """Refuse a plan with an input that `model.h` does not fill. It would compile, and read garbage."""
        steps = self._steps()
        written = {step.arrays[output].of for step in steps for output in step.manifest.outputs}
        used = {array.of for step in steps for array in step.arrays.values()}
        if unfilled := used - written - self.weights.keys() - HOST_BUFFERS.keys():
            raise UsageError(f"the plan reads {min(unfilled)!r:.80}, which a C header does not fill.")

    def _max_context(self, planned: int) -> int:
        """Find the longest context. A cache's strides grow with it, and may pass a kernel's limits."""
        limits = {
            (size, step.manifest.scalars[name].high)
            for step in self._steps()
            for name, size in step.scalars.items()
            if isinstance(size, Expr)
        }

        def is_too_long(context: int) -> bool:
            values = {ROWS.name: self.chunk, CONTEXT.name: context}
            return any(evaluate(size, values) > limit for size, limit in limits)

        if is_too_long(1):
            raise UsageError(f"the export's kernels take fewer rows than the plan's {self.chunk}.")
        # Positions are s32.
        return bisect.bisect_left(range(1, min(planned, 2**31 - 1) + 1), True, key=is_too_long)


def _weights(document: Mapping[str, Any], model: StoredModel) -> dict[str, PlanWeight]:
    """Collect the weights that the steps read, in the order of the file."""
    weights = {name: PlanWeight(tensor.data, tensor.offset) for name, tensor in model.tensors.items()}
    for name, values in document.get("constants", {}).items():
        weights[name] = PlanWeight(np.array(values, np.float32), None)
    for name, values in document.get("tables", {}).items():
        weights[name] = PlanWeight(np.array(values, np.int32), None)
    steps, views = document["prefill"]["steps"] + document["decode"]["steps"], document.get("views", {})
    names = {name for step in steps for name in step["arguments"].values()}
    used = {views[name]["of"] if name in views else name for name in names}
    ordered = sorted(weights.items(), key=lambda item: item[1].offset or 0)
    weights = {name: weight for name, weight in ordered if name in used}
    for name, (data, offset) in weights.items():
        if offset is None and data.dtype != np.int32 and (data.ndim > 1 or data.dtype != np.float32):
            raise _not_stored(f"{name!r:.80}")
    return weights


def _identify(model: StoredModel) -> tuple[int, int, int]:
    """The file's size, and the size and CRC of all that precedes its tensors."""
    offsets = [tensor.offset for tensor in model.tensors.values() if tensor.offset is not None]
    if model.path is None or not offsets:
        raise _not_stored("this model")
    try:
        with open(model.path, "rb") as file:
            return os.fstat(file.fileno()).st_size, min(offsets), zlib.crc32(file.read(min(offsets)))
    except OSError as error:
        raise UsageError(f"cannot read {model.path}: {error.strerror}.") from None


def _not_stored(what: str) -> UsageError:
    return UsageError(
        f"a C header loads its weights from one GGUF file, and {what} comes from none. "
        "Save the model as GGUF, or join its parts, and open that with `llm.load`."
    )


def _symbolic(shape: list[Any]) -> tuple[Size, ...]:
    return tuple({"rows": ROWS, "context": CONTEXT}.get(extent, extent) for extent in shape)


def _dense_strides(shape: tuple[Size, ...]) -> tuple[Size, ...]:
    return tuple(_product(shape[axis + 1 :]) for axis in range(len(shape)))


def _buffers(document: Mapping[str, Any]) -> dict[str, PlanArray]:
    buffers = {
        name: PlanArray(name, parse_dtype(buffer["type"]), _symbolic(buffer["shape"]))
        for name, buffer in document["buffers"].items()
    }
    for name, dtype in HOST_BUFFERS.items():
        if name not in buffers or buffers[name].dtype.name != dtype:
            raise UsageError(f"a C header needs the plan to have the {dtype} buffer {name}.")
    return {name: buffers[name] for name in (*HOST_BUFFERS, *buffers)}


def _scalars(
    id: str, manifest: Manifest, given: Mapping[str, PlanArray], max_rows: int
) -> dict[str, Size | float]:
    """Read a kernel's sizes off its arrays, as a call from Python does. Other scalars have their defaults."""
    if given.keys() != manifest.buffers.keys():
        raise UsageError(f"{id} takes {', '.join(manifest.buffers)}, but the plan gives {', '.join(given)}.")
    pairs: list[tuple[str, Size, Size]] = []
    for name, buffer in manifest.buffers.items():
        if given[name].dtype != buffer.dtype:
            raise UsageError(f"{id} takes {name} as {buffer.dtype}, but the plan has {given[name].dtype}.")
        shape = tuple(1 if max_rows == 1 and extent == ROWS else extent for extent in given[name].shape)
        pairs += ((name, declared, actual) for declared, actual in _match(buffer, shape, given[name].strides))
    sizes: dict[str, Size] = {}
    for _, declared, actual in pairs:
        if isinstance(declared, Expr) and declared.op == "arg":
            sizes.setdefault(declared.name, actual)
    scalars: dict[str, Size | float] = {}
    for name, scalar in manifest.scalars.items():
        if (value := sizes.get(name, scalar.default)) is None:
            raise UsageError(f"{id} needs {name}, which the plan does not give.")
        if not isinstance(value, Expr):
            scalar.check(value)
        scalars[name] = value
    # Two points tell apart any two products of the rows, the context and a constant.
    for point in ({ROWS.name: 2, CONTEXT.name: 3}, {ROWS.name: 5, CONTEXT.name: 7}):
        values = {name: evaluate(s, point) for name, s in scalars.items() if not isinstance(s, float)}
        for name, declared, actual in pairs:
            if evaluate(declared, values) != evaluate(actual, point):
                raise UsageError(
                    f"{id} takes {name} with shape {manifest.buffers[name].shape}, but the plan has "
                    f"{given[name].shape}. Export the plan's own kernels."
                )
    return scalars


def _match(
    buffer: Buffer, shape: tuple[Size, ...], strides: tuple[Size, ...] | None
) -> Iterator[tuple[Size, Size]]:
    """Pair each size and stride that a kernel declares for a buffer with the array's actual one."""
    elements = _product(shape)
    if len(shape) != len(buffer.shape):
        # The kernel splits or merges axes, as attention sees [rows, heads * head_dim] by head. An axis that
        # it leaves open takes what the fixed ones leave over.
        fixed = math.prod(extent for extent in buffer.shape if isinstance(extent, int))
        shape = tuple(extent if isinstance(extent, int) else elements // fixed for extent in buffer.shape)
        yield _product(buffer.shape), elements
    yield from zip(buffer.shape, shape, strict=True)
    yield from zip(buffer.strides, strides or _dense_strides(shape), strict=True)


def _product(sizes: tuple[Size, ...]) -> Size:
    """Multiply sizes, with the constant factors folded into one."""
    product: Size = math.prod(size for size in sizes if isinstance(size, int))
    for size in sizes:
        if isinstance(size, Expr):
            product = size * product
    return product
