"""Running a plan: one sequence, a chunk of the prompt or one new token at a time."""

import functools
import math
import secrets
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ptxgen import Device, DeviceError, UsageError
from ptxgen.llm.gguf_file import Array
from ptxgen.llm.machines import Launch, find_machine
from ptxgen.llm.model import Model
from ptxgen.llm.plan import CHUNK, Plan, Step


@dataclass(frozen=True)
class Sampling:
    """As in `ops.sample`. A temperature of 0 takes the likeliest token."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = field(default_factory=lambda: secrets.randbits(63))

    def __post_init__(self) -> None:
        largest = {"temperature": 1000, "top_k": 2**31 - 1, "top_p": 1, "seed": 2**63 - 1}
        for name, limit in largest.items():
            if not 0 <= getattr(self, name) <= limit:
                raise UsageError(f"{name} must be from 0 to {limit}, not {getattr(self, name)}.")


class Decoder:
    """A model on a device, with caches for `context` tokens.

    `device` is any of ptxgen's, or "reference" for the kernels' numpy references. "auto" is the GPU if
    there is one, and else "reference".
    """

    def __init__(self, model: Model, context: int, device: str | Device = "auto", chunk: int = CHUNK) -> None:
        if not 1 <= context <= model.context:
            raise UsageError(f"this model's context holds 1 to {model.context} tokens, not {context}.")
        self.context = context
        self.position = 0
        """How many tokens the caches hold. Lower it to forget the last ones."""
        self.times: list[float] = []
        """The clock when `generate` last began, and when each of its tokens was ready."""
        self._machine = find_machine(device)
        self.device = self._machine.name
        self.plan = Plan(self._machine.adapt(model), self._machine.target, chunk)
        self._arrays = self._allocate()
        self._kernels = {id: request.build() for id, request in self.plan.kernels.items()}
        self._prefill = functools.lru_cache(16)(functools.partial(self._bind, self.plan.prefill))
        self._prefill(chunk)  # binding compiles, which the first prompt should not wait for
        self._decode = self._machine.record(self._bind(self.plan.decode, 1))
        self._token = self._arrays["tokens"][:1]
        self._write(**{name: [value] for name, value in vars(Sampling()).items()})

    def prefill(self, tokens: Sequence[int]) -> None:
        """Add tokens to the caches."""
        self._check(tokens)
        for start in range(0, len(tokens), self.plan.chunk):
            chunk = tokens[start : start + self.plan.chunk]
            end = self.position + len(chunk)
            launch = self._prefill(len(chunk))
            self._write(
                tokens=chunk, positions=range(self.position, end), offsets=[0, len(chunk)], length=[end]
            )
            launch()
            self.position = end

    def step(self, token: int) -> Array:
        """Add one token to the caches, and return the logits of the next."""
        self._check([token])
        self._write(tokens=[token], length=[self.position + 1])
        self._advance()
        logits: Array = self._machine.read(self._arrays["logits"])[0]
        return logits

    def generate(
        self, prompt: Sequence[int], count: int, sampling: Sampling | None = None, stop: Collection[int] = ()
    ) -> Iterator[int]:
        """Start afresh, and yield up to `count` tokens: fewer at the context's end, or one of `stop`."""
        self.position, self.times = 0, [time.perf_counter()]
        self._check(prompt)
        if not len(prompt):
            raise UsageError("the prompt has no tokens. Give it some text.")
        if count < 1:
            return
        self._write(**{name: [value] for name, value in vars(sampling or Sampling()).items()})
        self.prefill(prompt[:-1])
        self._write(tokens=prompt[-1:], length=[len(prompt)])
        self._advance()
        # From here on the device feeds itself: each step leaves its token and length for the next.
        for left in reversed(range(min(count, self.context - len(prompt) + 1))):
            token = int(self._machine.read(self._token)[0])
            self.times.append(time.perf_counter())
            if token in stop:
                return
            if left and self._machine.queues:
                self._advance()  # so the GPU works while the caller deals with this token
            yield token
            if left and not self._machine.queues:
                self._advance()

    def _advance(self) -> None:
        self._decode()
        self.position += 1

    def _check(self, tokens: Sequence[int]) -> None:
        if (needed := self.position + len(tokens)) > self.context:
            raise UsageError(f"{needed} tokens do not fit a context of {self.context}. Shorten the prompt.")
        vocabulary = self.plan.model.vocabulary
        if wrong := [token for token in tokens if not 0 <= token < vocabulary]:
            raise UsageError(f"token {wrong[0]} is not one of the model's {vocabulary}.")

    def _write(self, **values: Sequence[float]) -> None:
        for name, value in values.items():
            self._machine.write(self._arrays[name], value)

    def _allocate(self) -> dict[str, Any]:
        model, sizes = self.plan.model, {"rows": self.plan.chunk, "context": self.context}
        try:
            weights = {name: tensor.data for name, tensor in model.tensors.items()}
            arrays = self._machine.weights(weights | self.plan.constants)
            for name, (dtype, shape, constant) in self.plan.buffers.items():
                extents = [sizes[extent] if isinstance(extent, str) else extent for extent in shape]
                arrays[name] = self._machine.buffer(extents, dtype, constant)
        except DeviceError as error:
            caches = math.prod([2, model.layers, model.kv_heads, self.context, model.head_dim, 2])
            raise DeviceError(
                f"the weights ({model.nbytes / 1e9:.2f} GB) and caches ({caches / 1e9:.2f} GB) do not "
                f"fit on the {self.device}: {error} Or use fewer tokens, or a smaller model."
            ) from None
        return arrays

    def _bind(self, steps: list[Step], rows: int) -> Launch:
        """Check each step's arguments for that many rows, once."""
        launches = []
        for step in steps:
            kernel = self._kernels[step.kernel]
            declared = kernel.program.declared.buffers
            arrays = {
                argument: self._view(name, rows, declared[argument].shape)
                for argument, name in step.arguments.items()
            }
            launches.append(self._machine.bind(kernel, arrays))

        def run() -> None:
            for launch in launches:
                launch()

        return run

    def _view(self, name: str, rows: int, declared: Sequence[Any]) -> Any:
        array, buffer = self._arrays[name], self.plan.buffers.get(name)
        if buffer and buffer.shape[0] == "rows":
            array = array[:rows]
        # Attention splits into heads what the matrix products take as one row.
        return array if len(array.shape) == len(declared) else array.reshape(rows, *declared[1:])
