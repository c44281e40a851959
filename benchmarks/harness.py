"""The method that every benchmark shares.

    table = Table("RMSNorm, bf16")
    norm = ours(ptxgen.build("RmsNorm", hidden_size=4096, dtype="bf16", target="native"), rows=16384)
    peer = torch_peer("torch.compile", torch.compile(rms_norm), **norm.inputs)
    table.versus("16384 × 4096", norm, peer, must=1.0, aim=1.03)
    table.against_ceiling("16384 × 4096", norm, must=0.8, aim=0.9)

Everything is timed by `ptxgen.runtime.timing`: in a CUDA graph, over enough copies of its buffers that none
stays in the cache. A row is printed as soon as it is known.
"""

import statistics
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ptxgen import Kernel, PtxgenError, build, native_target
from ptxgen.checking import check
from ptxgen.registry.ops.configs import best_config
from ptxgen.registry.tuning.ceiling import read_ceiling
from ptxgen.runtime import resolve_device
from ptxgen.runtime.timing import Copies, copies_needed, time_launches

ROUNDS = 3
"""Long kernels heat the card and slow it down, so our timings and the peer's are interleaved."""


@dataclass(frozen=True)
class Contender:
    name: str
    microseconds: Callable[[], float]
    """Times it afresh."""
    nbytes: int = 0
    flops: int | None = None
    inputs: Mapping[str, Any] = field(default_factory=dict)


def tuned(name: str, **options: Any) -> Kernel:
    """A kernel with the configuration that `ops` would take: the tuned one, or the cost model's."""
    target, gpu = native_target("cuda"), resolve_device("cuda").name
    return build(
        name, target=target, config=best_config(name, tuple(options.items()), target, gpu), **options
    )


def ours(kernel: Kernel, expected: Callable[..., Mapping[str, Any]] | None = None, **given: Any) -> Contender:
    """A kernel on `kernel.sample_inputs(**given)`, once its numbers on those inputs have been checked.

    Where numpy would take too long, `expected(**inputs)` gives the outputs by name, as numpy arrays.
    """
    inputs = kernel.sample_inputs(**given)
    if expected:
        report = check(kernel.program, inputs, expected(**inputs), kernel.limits, "cuda")
    else:
        report = kernel.verify("cuda", **inputs)
    if not report:
        raise PtxgenError(f"{kernel!r} is wrong, so it was not timed. {report}")
    return on_copies(kernel, inputs)


def on_copies(kernel: Kernel, inputs: Mapping[str, Any]) -> Contender:
    """A contender from a kernel that has been checked on these numpy inputs."""
    copies = Copies(kernel.program, inputs)
    return Contender(
        kernel.name, lambda: copies.time(kernel.program).microseconds, copies.nbytes, kernel.flops, inputs
    )


def ours_on_tensors(kernel: Kernel, expected: Any, **inputs: Any) -> Contender:
    """For a kernel of one output, whose buffers were made on the GPU since numpy would take too long."""
    ((name, limit),) = kernel.limits.items()
    out = kernel(**inputs).fill_(float("nan"))
    kernel(**inputs, **{name: out})
    error = ((out - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()
    if not error <= limit:
        raise PtxgenError(f"{kernel!r} is wrong, so it was not timed: a row errs by {error:.1e}.")
    first = inputs | {name: out}
    nbytes = sum(tensor.nbytes for tensor in first.values())
    calls = [kernel.program.bind(**copy) for copy in _clones(first, nbytes)]

    def microseconds() -> float:
        return time_launches(lambda index, stream: calls[index](stream), len(calls)).microseconds

    return Contender(kernel.name, microseconds, nbytes, kernel.flops, inputs)


def _clones(first: dict[str, Any], nbytes: int) -> list[dict[str, Any]]:
    return [first] + [
        {key: value.clone() if hasattr(value, "clone") else value for key, value in first.items()}
        for _ in range(copies_needed(nbytes) - 1)
    ]


def to_torch(value: Any) -> Any:
    """A numpy array, bf16 and FP8 too, as a tensor on the GPU. Anything else stays as it is."""
    import torch

    if not isinstance(value, np.ndarray):
        return value
    raw = torch.from_numpy(np.ascontiguousarray(value).view(np.uint8)).cuda()
    return raw.view(getattr(torch, value.dtype.name))


def torch_peer(name: str, function: Callable[..., Any], /, **arguments: Any) -> Contender:
    """`function(**arguments)` in torch. Tensors and numpy arrays are copied as ours are, strides and all."""
    import torch

    def tensors(values: Any) -> list[Any]:
        listed = values if isinstance(values, list | tuple) else [values]
        return [value for value in listed if isinstance(value, torch.Tensor)]

    first = {key: to_torch(value) for key, value in arguments.items()}
    touched = tensors(list(first.values())) + tensors(function(**first))
    nbytes = sum({tensor.data_ptr(): tensor.nbytes for tensor in touched}.values())
    copies = _clones(first, nbytes)
    results = {}  # If they were freed, torch would write each result over the last, in L2.

    def launch(index: int, stream: int) -> None:
        with torch.cuda.stream(torch.cuda.ExternalStream(stream)):
            results[index] = function(**copies[index])

    return Contender(name, lambda: time_launches(launch, len(copies)).microseconds, nbytes)


def time_interleaved(*contenders: Contender) -> list[float]:
    """The median microseconds of each."""
    rounds = [[contender.microseconds() for contender in contenders] for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def run_sections(*sections: Callable[[], None]) -> None:
    """Run the sections that the command line names, or else all."""
    by_name = {section.__name__: section for section in sections}
    if unknown := [name for name in sys.argv[1:] if name not in by_name]:
        sys.exit(f"There is no section {unknown[0]}. There are: {', '.join(by_name)}.")
    for name in sys.argv[1:] or by_name:
        by_name[name]()


class Table:
    """A Markdown table on stdout. A ratio is our speed over the peer's, so more is better."""

    def __init__(self, title: str) -> None:
        print(f"\n{title}, on an {resolve_device('cuda').name}.\n")
        print("| case | ours | peer | ratio | must | aim | |\n|---|---|---|---|---|---|---|", flush=True)

    def versus(
        self, case: str, us: Contender, peer: Contender, must: float | None = None, aim: float | None = None
    ) -> float:
        """Add a row that compares two contenders, and return its ratio."""
        our_time, peer_time = time_interleaved(us, peer)
        theirs = f"{peer.name} {_speed(peer_time, us.flops)}"
        return self.row(case, _speed(our_time, us.flops), theirs, peer_time / our_time, must, aim)

    def against_ceiling(
        self, case: str, us: Contender, must: float | None = None, aim: float | None = None, nbytes: int = 0
    ) -> float:
        """Add a row for a share of the read ceiling. `nbytes` counts in place of all the buffers' bytes."""
        (microseconds,), ceiling = time_interleaved(us), read_ceiling()
        rate = (nbytes or us.nbytes) / microseconds * 1e6
        figures = f"{_speed(microseconds)}, {rate / 1e12:.2f} TB/s", f"ceiling {ceiling / 1e12:.2f} TB/s"
        return self.row(case, *figures, rate / ceiling, must, aim, style="{:.1%}")

    def row(
        self,
        case: str,
        us: str,
        peer: str,
        ratio: float,
        must: float | None = None,
        aim: float | None = None,
        style: str = "{:.2f} ×",
    ) -> float:
        """Add a row of figures that were worked out elsewhere, such as a mean of ratios."""
        verdict = (
            "short" if must and ratio < must else "aim met" if aim and ratio >= aim else "met" * bool(must)
        )
        ratios = ["" if value is None else style.format(value) for value in (ratio, must, aim)]
        print(f"| {' | '.join([case, us, peer, *ratios, verdict])} |", flush=True)
        return ratio


def _speed(microseconds: float, flops: int | None = None) -> str:
    if microseconds >= 1e5:
        return f"{microseconds / 1e6:.2f} s"
    time = f"{microseconds:.{2 if microseconds < 100 else 1}f} µs"
    return f"{time}, {flops / microseconds / 1e6:.1f} TFLOP/s" if flops else time
