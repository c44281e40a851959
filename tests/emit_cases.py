"""Building cases by name. As a script it serves any commit of ptxgen, so it uses only released names.

A case is one line: a target, a variant and its parameters, as in `sm_90a Gemm m=70 dtype=bf16`.
"""

import json
import os
import shlex
import sys
from concurrent.futures import ProcessPoolExecutor

import ptxgen


def build(case):
    target, kernel, *parameters = shlex.split(case)
    return ptxgen.build(kernel, target=target, **dict(each.split("=", 1) for each in parameters))


def emit(case):
    try:
        kernel = build(case)
    except (ptxgen.UsageError, ptxgen.UnsupportedError) as error:
        return {"refused": str(error)}
    return {"ptx": kernel.ptx, "manifest": kernel.manifest}


def for_each(function, cases):
    """Its result for each case, worked out on all cores."""
    with ProcessPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        return dict(zip(cases, pool.map(function, cases, chunksize=4), strict=True))


if __name__ == "__main__":
    json.dump(for_each(emit, json.load(sys.stdin)), sys.stdout)
