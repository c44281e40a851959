"""What a C program that was written against a release relies on: entry names and `_launch`'s arguments."""

import json
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "data" / "release"
LAUNCHES = FOLDER / "launches.jsonl"


def _of_kind(manifest, kind):
    return {argument["name"]: argument for argument in manifest["arguments"] if argument["kind"] == kind}


def signature(manifest):
    """What must stay as it is. Tensor maps are made inside `_launch`, so they may come and go."""
    passed = [argument for argument in manifest["arguments"] if argument["kind"] != "tensor_map"]
    words = ([a.get("direction", a["kind"]), a.get("type"), a["name"]] for a in passed)
    return {
        "entries": [launch["entry"] for launch in manifest["launches"]],
        "arguments": [" ".join(filter(None, each)) for each in words],
    }


def demands(manifest):
    """What the caller must see to. A later release may ask less, but never more."""
    mapped = {argument["buffer"] for argument in _of_kind(manifest, "tensor_map").values()}
    buffers, sizes = _of_kind(manifest, "buffer"), _of_kind(manifest, "size")
    return {
        "alignments": {name: max(b["alignment"], 16 * (name in mapped)) for name, b in buffers.items()},
        "in_place": [f"{name} = {other}" for name, b in buffers.items() for other in b["may_alias"]],
        "read_early": [name for name, buffer in buffers.items() if buffer["read_early"]],
        "zeroed": [name for name, each in _of_kind(manifest, "workspace").items() if each["zeroed"]],
        "multiples": {name: size["multiple_of"] for name, size in sizes.items() if "multiple_of" in size},
        "max": [size["max"] for size in sizes.values()],
    }


def breaks(recorded, manifest):
    """Each way in which a caller of the recorded kernel would be wrong for this one."""
    if changed := [
        f"{k} were {recorded[k]}, now {v}" for k, v in signature(manifest).items() if v != recorded[k]
    ]:
        return changed
    return list(_further_demands(recorded, demands(manifest), list(_of_kind(manifest, "size"))))


def _further_demands(old, new, sizes):
    for name, alignment in new["alignments"].items():
        if alignment > old["alignments"][name]:
            yield f"{name} must now be aligned to {alignment}, not {old['alignments'][name]}"
    yield from (f"{pair} is no longer allowed" for pair in old["in_place"] if pair not in new["in_place"])
    yield from (f"{name} is now read early" for name in new["read_early"] if name not in old["read_early"])
    yield from (f"{name} must now be zeroed" for name in new["zeroed"] if name not in old["zeroed"])
    for name, multiple in new["multiples"].items():
        if old["multiples"].get(name, 1) % multiple:
            yield f"{name} must now be a multiple of {multiple}"
    for name, was, now in zip(sizes, old["max"], new["max"], strict=True):
        if now < was:
            yield f"{name} is now at most {now}, not {was}"


def as_text(manifests):
    """A line for each signature, with the cases that have it. Each case has its own maxima."""
    groups = {}
    for case, manifest in manifests.items():
        facts = signature(manifest) | demands(manifest)
        maxima = facts.pop("max")
        groups.setdefault(json.dumps(facts), {})[case] = maxima
    return "".join(json.dumps(json.loads(key) | {"cases": cases}) + "\n" for key, cases in groups.items())


def read_launches():
    groups = map(json.loads, LAUNCHES.read_text("utf-8").splitlines())
    return {case: group | {"max": maxima} for group in groups for case, maxima in group["cases"].items()}
