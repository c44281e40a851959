"""What a C program that was written against a release relies on: entry names and `_launch`'s arguments."""

import json
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "data" / "release"
LAUNCHES = FOLDER / "launches.jsonl"


def _passed(manifest):
    """Tensor maps are made inside `_launch`, so they may come and go."""
    return [argument for argument in manifest["arguments"] if argument["kind"] != "tensor_map"]


def signature(manifest):
    """What must stay as it is."""
    words = ([a.get("direction", a["kind"]), a.get("type"), a["name"]] for a in _passed(manifest))
    return {
        "entries": [launch["entry"] for launch in manifest["launches"]],
        "arguments": [" ".join(filter(None, each)) for each in words],
    }


def demands(manifest):
    """What the caller must see to. A later release may ask less, but never more."""
    mapped = {argument["buffer"] for argument in manifest["arguments"] if argument["kind"] == "tensor_map"}
    buffers = [argument for argument in manifest["arguments"] if argument["kind"] == "buffer"]
    return {
        "alignments": {b["name"]: max(b["alignment"], 16 * (b["name"] in mapped)) for b in buffers},
        "zeroed": [argument["name"] for argument in _passed(manifest) if argument.get("zeroed")],
    }


def breaks(recorded, manifest):
    """Each way in which a caller of the recorded kernel would be wrong for this one."""
    if manifest is None:
        return ["it is refused"]
    if changed := [
        f"{k} were {recorded[k]}, now {v}" for k, v in signature(manifest).items() if v != recorded[k]
    ]:
        return changed
    asked = demands(manifest)
    return [
        *(f"{name} must now be zeroed" for name in asked["zeroed"] if name not in recorded["zeroed"]),
        *(
            f"{name} must now be aligned to {alignment}, not {recorded['alignments'][name]}"
            for name, alignment in asked["alignments"].items()
            if alignment > recorded["alignments"][name]
        ),
    ]


def as_text(manifests):
    """A line for each signature, with the cases that have it."""
    groups = {}
    for case, manifest in manifests.items():
        groups.setdefault(json.dumps(signature(manifest) | demands(manifest)), []).append(case)
    return "".join(json.dumps(json.loads(key) | {"cases": cases}) + "\n" for key, cases in groups.items())


def read_launches():
    groups = map(json.loads, LAUNCHES.read_text("utf-8").splitlines())
    return {case: group for group in groups for case in group["cases"]}
