"""Error logs, as both ptxas and the driver's JIT compiler write them."""

import re

_MAX_MESSAGES = 12


def quote_lines(log: str, ptx: str) -> str:
    """The first messages of an assembler's log, each followed by the line of PTX that it is about."""
    source, quoted = ptx.split("\n"), []
    for message in log.strip().splitlines()[:_MAX_MESSAGES]:
        quoted.append(message)
        if (location := re.search(r"line (\d+);", message)) and 0 < int(location[1]) <= len(source):
            quoted.append(f"    {source[int(location[1]) - 1].strip()[:200]}")
    return "\n".join(quoted)
