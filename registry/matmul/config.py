"""How a matmul is scheduled, as a value that can be spelt, compared and stored."""

from __future__ import annotations

import re
from dataclasses import dataclass, fields
from typing import Any, Literal

from ptxgen.errors import UsageError
from ptxgen.utils.names import fold, look_up

ENGINES = ("wgmma", "mma", "fma", "tcgen05")
SCHEDULERS = ("static", "dynamic", "stream_k", "in_cluster")

_LARGEST_NUMBER = 4096
_LONGEST_TEXT = 300
_NUMBERS = {
    "tile": ("tile_m", "tile_n", "tile_k"),
    "stages": ("stages",),
    "part": ("part_m", "part_n"),
    "cluster": ("cluster_m", "cluster_n"),
    "band": ("band",),
    "split_k": ("split_k",),
    "blocks": ("blocks",),
}
_WORDS: dict[str, tuple[str, Any]] = {
    **{engine: ("engine", engine) for engine in ENGINES},
    "pingpong": ("pingpong", True),
    "swap": ("swap", True),
    "trim": ("trim", True),
    "pair": ("pair", True),
    **{scheduler: ("scheduler", scheduler) for scheduler in SCHEDULERS},
}


@dataclass(frozen=True)
class GemmConfig:
    """Spelt like `wgmma,tile=128x256x64,stages=4,cluster=2x1`. `rules.py` says which ones are valid.

    The engine names the main loop, and `mma` with `swap` names the streaming one for small M.
    """

    engine: Literal["wgmma", "mma", "fma", "tcgen05"]
    """The instruction: Hopper's `wgmma`, `mma.sync`, FMAs on CUDA cores (SIMT), or sm_100a's `tcgen05`."""
    tile_m: int
    tile_n: int
    tile_k: int
    stages: int = 2
    """How many k-tiles shared memory holds."""
    part_m: int = 0
    part_n: int = 0
    """The warp tile (mma) or the thread tile (fma). Without one, fma reads straight from global memory."""
    pingpong: bool = False
    """Two warpgroups take alternate tiles, so that one's epilogue hides behind the other's main loop."""
    cluster_m: int = 1
    cluster_n: int = 1
    """A cluster takes this many neighbouring tiles, and multicasts the operand that they share."""
    swap: bool = False
    """Work out the transposed product, so that `tile_m` can be as small as 8."""
    band: int = 8
    """The raster group: tiles go column by column within this many rows of tiles, for reuse in L2."""
    scheduler: Literal["static", "dynamic", "stream_k", "in_cluster"] = "static"
    """Tiles go round-robin; or come from an atomic counter; or the last wave's k-tiles are shared out.
    With `in_cluster`, a tile's splits are one cluster, and meet in distributed shared memory."""
    split_k: int = 1
    blocks: int = 1
    """How many CTAs must fit on an SM together."""
    trim: bool = False
    """A tile that its group of rows fills only in part takes fewer copies, and narrower MMAs."""
    pair: bool = False
    """A cluster's two CTAs share each `tcgen05` MMA, and each holds half of the operand that they share."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value, lowest = getattr(self, field.name), 0 if field.default == 0 else 1
            if field.type == "int" and not (type(value) is int and lowest <= value <= _LARGEST_NUMBER):
                raise UsageError(
                    f"{field.name} must be from {lowest} to {_LARGEST_NUMBER}, not {value!r:.40}."
                )
        if self.engine not in ENGINES or self.scheduler not in SCHEDULERS:
            raise UsageError(f"the engine must be one of {ENGINES}, and the scheduler one of {SCHEDULERS}.")

    @staticmethod
    def parse(text: str | GemmConfig) -> GemmConfig:
        """The reverse of `str`. Commas or spaces part the settings, in any order and letter case."""
        if isinstance(text, GemmConfig):
            return text
        if not isinstance(text, str) or len(text) > _LONGEST_TEXT:
            raise UsageError(f"expected a configuration such as wgmma,tile=128x256x64, not {text!r:.60}.")
        chosen: dict[str, Any] = {}
        for setting in re.findall(r"[^\s,]+", re.sub(r"\s*=\s*", "=", text)):
            for name, value in _read_setting(setting).items():
                if chosen.setdefault(name, value) != value:
                    raise UsageError(f"the configuration gives {name} twice.")
        if not {"engine", "tile_m"} <= chosen.keys():
            raise UsageError("a configuration names an engine and a tile, as in wgmma,tile=128x256x64.")
        return GemmConfig(**chosen)

    def __str__(self) -> str:
        changed = {field.name for field in fields(self) if getattr(self, field.name) != field.default}
        numbers = [
            f"{key}={'x'.join(str(getattr(self, name)) for name in names)}"
            for key, names in _NUMBERS.items()
            if changed.intersection(names)
        ]
        engine, *words = [
            w for w, (name, on) in _WORDS.items() if name in changed and getattr(self, name) == on
        ]
        return ",".join([engine, *numbers, *words])

    @property
    def cluster(self) -> int:
        return self.cluster_m * self.cluster_n

    @property
    def splits(self) -> bool:
        """Whether several CTAs may add to one tile, by split-K or stream-K."""
        return self.split_k > 1 or self.scheduler == "stream_k"

    @property
    def is_warp_specialised(self) -> bool:
        """Whether some warps only fill the stages, which the MMA then reads by itself."""
        return self.engine in ("wgmma", "tcgen05")

    @property
    def sides(self) -> tuple[int, int]:
        """The tile's M and N as `wgmma` and `tcgen05` see them, which `swap` exchanges."""
        return (self.tile_n, self.tile_m) if self.swap else (self.tile_m, self.tile_n)

    @property
    def heights(self) -> range:
        """The rows of x that a tile's MMAs may take. Each height has a main loop of its own."""
        unit = 8 if self.tile_m == 16 else 16
        steps = (n for n in (4, 3, 2) if self.trim and self.tile_m % (unit * n) == 0)
        step = self.tile_m // next(steps, 1)
        return range(step, self.tile_m + 1, step)

    @property
    def consumers(self) -> int:
        """The warpgroups that issue `wgmma`, or that take `tcgen05`'s accumulators."""
        return 2 if self.pingpong or self.sides[0] > 64 else 1

    @property
    def math_threads(self) -> int:
        """The threads that hold one tile's accumulators."""
        if self.is_warp_specialised:
            return 128 if self.pingpong else 128 * self.consumers
        parts = self.tile_m // self.part_m * (self.tile_n // self.part_n)
        return 32 * parts if self.engine == "mma" else parts

    @property
    def accumulators(self) -> int:
        """How many accumulators each of the `math_threads` holds."""
        return self.tile_m * self.tile_n // self.math_threads

    summing_threads, sums_per_thread = math_threads, accumulators  # These are their released names.


def workspaces(c: GemmConfig) -> tuple[bool, bool]:
    """Whether a configuration needs split-K's workspaces, and whether it needs the dynamic scheduler's."""
    return c.splits and c.scheduler != "in_cluster", c.scheduler == "dynamic"


def main_loop(c: GemmConfig) -> Literal["tcgen05", "wgmma", "mma", "streaming", "sgemm", "simt"]:
    """The file or folder of `mainloops/` that runs a configuration."""
    if c.engine == "fma":
        return "sgemm" if c.part_m or c.part_n else "simt"
    return "streaming" if c.engine == "mma" and c.swap else c.engine


def _read_setting(setting: str) -> dict[str, Any]:
    key, equals, value = setting.partition("=")
    if not equals and fold(key) not in map(fold, _NUMBERS):
        name, meaning = look_up("setting", key, _WORDS)
        return {name: meaning}
    names, numbers = look_up("setting", key, _NUMBERS), value.lower().split("x")
    if len(numbers) != len(names) or not all(number.isascii() and number.isdigit() for number in numbers):
        raise UsageError(f"expected {key}={'x'.join(name.upper() for name in names)}, not {setting!r}.")
    return dict(zip(names, map(int, numbers), strict=True))
