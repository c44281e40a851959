"""A module's text, and the instructions in it that findings and profiles name."""

from dataclasses import dataclass, field

from ptxgen.sim.findings import Finding


@dataclass(slots=True, eq=False)
class Site:
    """What the memory checks and the profile need to know about an instruction."""

    opcode: str
    line: int
    strong: bool = field(default=False, kw_only=True)
    """Whether its accesses are atomic, volatile or have a memory order."""


@dataclass
class SourceText:
    lines: list[str]
    origins: dict[int, str]
    """The "file:line" that each PTX line came from."""

    def annotate(self, finding: Finding) -> Finding:
        if finding.line is not None:
            finding.text = " ".join(self.lines[finding.line - 1].split())[:200]
            finding.origin = self.origins.get(finding.line)
        return finding
