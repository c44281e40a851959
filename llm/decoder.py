"""Running a plan on one sequence: chunked prefill of the prompt, then decode, one token at a time."""

import functools
import secrets
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from ptxgen import Device, DeviceError, Kernel, Request, UsageError
from ptxgen.llm.backends import Launch, find_backend
from ptxgen.llm.gguf_file import Array
from ptxgen.llm.model import Model
from ptxgen.llm.plan import CHUNK, Plan
from ptxgen.llm.trace import PlanStep, Ref, sized

_MAX_CHUNK, _MAX_SCRATCH_BYTES = 4096, 380e6
_COMPILING_THREADS = 8


@dataclass(frozen=True)
class Sampling:
    """The settings of `ops.sample`. A temperature of 0 is greedy decoding."""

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
    """A model on a device, with a KV cache for `context` tokens.

    `device` is any of ptxgen's, or "reference" for the kernels' numpy references. "auto" is the GPU if
    there is one, and else "reference". `chunk` and `activations` are `Plan`'s, and by default suit the
    device. `on_upload` is called with the bytes of each tensor that has reached it.
    """

    def __init__(
        self,
        model: Model,
        context: int,
        device: str | Device = "auto",
        chunk: int | None = None,
        activations: str | None = None,
        on_upload: Callable[[int], object] = lambda nbytes: None,
    ) -> None:
        self.context = context
        self.position = 0
        """How many tokens the KV cache holds. Lower it to drop the last ones, up to `plan.rewind`."""
        self.times: list[float] = []
        """`time.perf_counter()` at the start of the last `generate`, then when each token was ready."""
        self._backend, self._furthest = find_backend(device), 0
        self.device, target = self._backend.name, self._backend.target
        activations = activations or self._backend.activations
        plan = functools.partial(
            Plan, self._backend.adapt(model), target, context=context, activations=activations
        )
        self.plan = plan(_fitting_chunk(plan(CHUNK)) if chunk is None else chunk)
        weights = {
            name: tensor.data for name, tensor in self.plan.model.tensors.items()
        } | self.plan.constants
        self._arrays, self._kernels = self._allocate(weights), dict[str, Kernel]()
        # With cold caches the driver takes longer to compile the kernels than to upload the weights.
        with ThreadPoolExecutor(_COMPILING_THREADS) as pool:
            one_each = {step.kernel: step for step in self.plan.prefill + self.plan.decode}
            compiling = pool.map(self._compile, one_each.values(), [self.plan.kernels[id] for id in one_each])
            try:
                self._backend.upload(self._arrays, weights, on_upload)
                list(compiling)
            finally:
                pool.shutdown(cancel_futures=True)
        self._prefill = functools.lru_cache(16)(functools.partial(self._bind, self.plan.prefill))
        self._decode = self._backend.capture(self._bind(self.plan.decode, 1))
        self._take_token = self._backend.reader(self._arrays["tokens"][:1])
        self._write(**{name: [value] for name, value in vars(Sampling()).items()})

    def prefill(self, tokens: Sequence[int]) -> None:
        """Add tokens to the KV cache."""
        self._prepare(tokens)
        for start in range(0, len(tokens), self.plan.chunk):
            chunk = tokens[start : start + self.plan.chunk]
            end = self.position + len(chunk)
            launch = self._prefill(len(chunk))
            self._write(
                tokens=chunk, positions=range(self.position, end), offsets=[0, len(chunk)], length=[end]
            )
            launch()
            self._advance(len(chunk))

    def step(self, token: int) -> Array:
        """Add one token to the KV cache, and return the logits of the next."""
        self._prepare([token])
        self._write(tokens=[token], length=[self.position + 1])
        self._decode_step()
        logits: Array = self._backend.read(self._arrays["logits"])[0]
        return logits

    def generate(
        self, prompt: Sequence[int], count: int, sampling: Sampling | None = None, stop: Collection[int] = ()
    ) -> Iterator[int]:
        """Reset the KV cache, then yield up to `count` tokens. A full context or a `stop` token ends it."""
        self.position, self.times = 0, [time.perf_counter()]
        self._prepare(prompt)
        if not len(prompt):
            raise UsageError("the prompt has no tokens. Give it some text.")
        if count < 1:
            return
        self._write(**{name: [value] for name, value in vars(sampling or Sampling()).items()})
        self.prefill(prompt[:-1])
        self._write(tokens=prompt[-1:], length=[len(prompt)])
        self._decode_step()
        # The host writes nothing more: each step leaves its token and length on the device for the next.
        # A GPU starts that step before the host has seen the token, unless a stop could not undo it.
        runs_ahead = self._backend.is_async and self.plan.rewind > 0
        for left in reversed(range(min(count, self.context - len(prompt) + 1))):
            wait_for_token = self._take_token()
            if is_ahead := bool(left and runs_ahead):
                self._decode_step()
            token = int(wait_for_token()[0])
            self.times.append(time.perf_counter())
            if token in stop:
                if is_ahead:  # A ring holds one token more than going back by `plan.rewind` needs.
                    self.position, self._furthest = self.position - 1, self._furthest - 1
                    self._take_token()()  # The caller's next stream might not wait for that step.
                return
            if left and self._backend.is_async and not is_ahead:
                self._decode_step()  # It still overlaps the caller's work on this token.
            yield token
            if left and not self._backend.is_async:
                self._decode_step()

    def _decode_step(self) -> None:
        self._decode()
        self._advance(1)

    def _advance(self, tokens: int) -> None:
        self.position += tokens
        self._furthest = max(self._furthest, self.position)

    def _prepare(self, tokens: Sequence[int]) -> None:
        """Check that these can come next, and clear the recurrent states for a new sequence."""
        if not 0 <= self.position <= self._furthest:
            raise UsageError(f"the position is {self.position}, but {self._furthest} tokens were added.")
        if self.position and self.position < self._furthest - self.plan.rewind:
            raise UsageError(
                f"this model's windows or states can go back {self.plan.rewind} tokens from "
                f"{self._furthest}, not to {self.position}. Start again from position 0."
            )
        if (needed := self.position + len(tokens)) > self.context:
            raise UsageError(f"{needed} tokens do not fit a context of {self.context}. Shorten the prompt.")
        vocabulary = self.plan.model.vocabulary
        if wrong := [token for token in tokens if not 0 <= token < vocabulary]:
            raise UsageError(f"token {wrong[0]} is not one of the model's {vocabulary}.")
        if not self.position:
            self._furthest = 0
            for name in self.plan.states:
                self._backend.clear(self._arrays[name])

    def _write(self, **values: Sequence[float] | Array) -> None:
        for name, value in values.items():
            self._backend.write(self._arrays[name], value)

    def _compile(self, step: PlanStep, request: Request) -> None:
        self._kernels[step.kernel] = request.build()
        self._bind([step], 1)

    def _allocate(self, weights: dict[str, Array]) -> dict[str, Any]:
        model, buffers, rows = self.plan.model, self.plan.buffers, self.plan.chunk
        try:
            arrays = self._backend.room_for(weights)
            for kind in dict.fromkeys(buffers.values()):
                alike = {n: sized(b.shape, rows, self.context) for n, b in buffers.items() if b == kind}
                arrays |= self._backend.buffers(alike, kind.dtype, kind.constant)
        except DeviceError as error:
            caches = self.plan.cache_bytes
            raise DeviceError(
                f"the weights ({model.nbytes / 1e9:.2f} GB) and KV cache ({caches / 1e9:.2f} GB) do not "
                f"fit on the {self.device}: {error} Or use fewer tokens, or a smaller model."
            ) from None
        return arrays

    def _bind(self, steps: list[PlanStep], rows: int) -> Launch:
        """Bind and check each step's arrays for `rows` tokens, and return a function that launches all."""
        launches = []
        for step in steps:
            kernel = self._kernels[step.kernel]
            declared = kernel.program.declared.buffers
            arrays = {
                argument: self._view(name, rows, declared[argument].shape)
                for argument, name in step.arguments.items()
            }
            launches.append(self._backend.bind(kernel, arrays))

        def run() -> None:
            for launch in launches:
                launch()

        return run

    def _view(self, name: str, rows: int, declared: Sequence[Any]) -> Any:
        view = self.plan.views.get(name) or Ref(name, "", ())
        array, buffer = self._arrays[view.of], self.plan.buffers.get(view.of)
        array = array[:rows] if buffer and buffer.shape[0] == "rows" else array
        array = array.reshape(sized(view.whole, rows, self.context)) if view.reshaped else array
        array = array[(*[slice(None)] * view.cut[0], slice(*view.cut[1:]))] if view.cut else array
        array = array.swapaxes(0, 1) if view.swapped else array
        if len(array.shape) == len(declared):
            return array
        # The matmuls see [rows, heads * head_dim], where attention declares [rows, heads, head_dim].
        return array.reshape([size if isinstance(size, int) else -1 for size in declared])


def _fitting_chunk(plan: Plan) -> int:
    """Larger chunks are faster, above all with experts."""
    chunk = plan.chunk
    while chunk < min(plan.context, _MAX_CHUNK) and 2 * chunk * plan.token_bytes <= _MAX_SCRATCH_BYTES:
        chunk *= 2
    return chunk
