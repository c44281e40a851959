"""`ptxgen verify`"""

import sys
from collections import Counter
from dataclasses import asdict
from textwrap import indent
from typing import Any

import click

import ptxgen
from ptxgen import Device, Gpu, Kernel, Request, Simulator
from ptxgen.cli import FAILED
from ptxgen.cli.cases import Case, Skipped, Subject, from_export, from_gguf, from_request, small_cases
from ptxgen.cli.kernels import KernelCommand, KernelSource, choose, for_targets, spec_option, target_option
from ptxgen.cli.output import json_option, print_json, progress, remark


@click.command("verify", cls=KernelCommand)
@click.option(
    "--all", "everything", cls=KernelSource, is_flag=True, help="Every kernel, at small and awkward sizes."
)
@spec_option
@click.option("--gguf", cls=KernelSource, metavar="FILE", help="A GEMV on each tensor of a model.")
@click.option("--manifest", cls=KernelSource, metavar="DIR", help="The PTX files that `emit` exported.")
@click.option(
    "--device", default="auto", metavar="DEVICE", help="auto, cuda, cuda:N or sim.  [default: auto]"
)
@target_option("native, or the spec's")
@click.option(
    "--seed", type=click.IntRange(0), default=0, metavar="N", help="Seeds the inputs.  [default: 0]"
)
@click.option(
    "--profile", is_flag=True, help="Count instructions, traffic and bank conflicts in the simulator."
)
@json_option
def command(request: Request | None, device: str, profile: bool, as_json: bool, **options: Any) -> None:
    """Run kernels, and compare them with a float64 reference."""
    device = device.strip().lower()
    if profile:
        if device not in ("auto", "sim"):
            raise click.UsageError("--profile counts in the simulator. Leave out --device.")
        device = "sim"
    results = []
    with progress(_cases(request, device, **options), "Verifying") as cases:
        for case in cases:
            try:
                result, text = _check(case, device, options["seed"], profile)
            except Exception as error:
                if not case.may_be_broken:
                    raise
                fault = f"{type(error).__name__}: {error}"
                result, text = {"ok": False, "outputs": {}, "faults": [fault]}, f"FAILED   {case}: {fault}"
            results.append({"case": case.name, **result})
            if not as_json:
                print(text, flush=True)
    verdicts = Counter(result["ok"] for result in results)
    if not verdicts[True] + verdicts[False]:
        raise ptxgen.UsageError("there was nothing to check.")
    if as_json:
        print_json(results)
    if len(results) > 1:
        remark(f"{verdicts[True]} passed, {verdicts[False]} failed, {verdicts[None]} skipped.")
    if verdicts[False]:
        sys.exit(FAILED)


def _cases(
    request: Request | None,
    device: str,
    everything: bool,
    spec: str | None,
    gguf: str | None,
    manifest: str | None,
    targets: tuple[str, ...],
    seed: int,
) -> list[Case]:
    if manifest is not None:
        if targets:
            raise click.UsageError("exported files have their targets already. Leave out --target.")
        return [from_export(exported) for exported in ptxgen.read_export(manifest)]
    if gguf is not None:
        gemvs = choose(Request(ptxgen.find_variant("QuantizedGemv")), None, targets, "native", device)
        return from_gguf(gguf, [gemv.target for gemv in gemvs], ptxgen.resolve_device(device), seed)
    if everything:
        requests = for_targets(small_cases(), targets or ["native"], device)
    else:
        requests = choose(request, spec, targets, "native", device)
    return [from_request(each, optional=everything) for each in requests]


def _check(case: Case, device_name: str, seed: int, profile: bool) -> tuple[dict[str, Any], str]:
    """Verify one case, and return the result both as JSON and as text."""
    try:
        subject = case.prepare()
        device = Simulator(profile=True) if profile else _device_for(subject.kernel, device_name)
    except Skipped as reason:
        return {"ok": None, "skipped": str(reason)}, f"skipped  {case}: {reason}"
    kernel = subject.kernel
    report = _run(subject, device, seed)
    result = report.to_json() | {"parameters": kernel.parameters}
    details = "; ".join([*(f"{name} {output}" for name, output in report.outputs.items()), *report.faults])
    text = f"{'ok' if report else 'FAILED':7}  {case} for {kernel.target} on {report.device}: {details}"
    if isinstance(device, Simulator) and device.profile and report.outputs:
        resources = _resources(subject)
        result |= {"profile": _profile_json(device.profile), "resources": resources}
        text += "\n" + indent(f"{device.profile}\n{_resources_text(resources)}", "  ")
    return result, text


def _device_for(kernel: Kernel, name: str) -> Device:
    """The named device. "auto" falls back to the simulator if the GPU cannot run the kernel's target."""
    device = ptxgen.resolve_device(name)
    if not isinstance(device, Gpu):
        return device
    if ptxgen.TARGETS[kernel.target].runs_on(device.capability):
        try:
            device.synchronize()
        except ptxgen.DeviceError as error:
            # CUDA errors are sticky: an earlier case's fault has left the context unusable.
            raise Skipped(str(error).split("; ")[0]) from None
        return device
    if name != "auto":
        raise ptxgen.UsageError(
            f"the {device.name} cannot run {kernel.target}. Use --target native or --device sim."
        )
    return ptxgen.resolve_device("sim")


def _run(subject: Subject, device: Device, seed: int) -> ptxgen.Report:
    """A fault on the device fails the check, and so does an exported file that is missing or damaged."""
    kernel, exported = subject.kernel, subject.exported
    faults = (ptxgen.PtxgenError,) if exported else (ptxgen.SimulatorError, ptxgen.DeviceError)
    try:
        return kernel.verify(device, seed, program=exported.load() if exported else None, **subject.given)
    except faults as fault:
        device_label = str(device) if isinstance(device, Gpu) else "sim"
        return ptxgen.Report(kernel.name, kernel.target, device_label, {}, (str(fault),))


def _resources(subject: Subject) -> dict[str, dict[str, int]] | None:
    if ptxgen.find_ptxas() is None:
        return None
    text = subject.exported.ptx if subject.exported else subject.kernel.ptx
    return {
        entry: asdict(used) for entry, used in ptxgen.assemble(text, subject.kernel.target).entries.items()
    }


def _resources_text(resources: dict[str, dict[str, int]] | None) -> str:
    if resources is None:
        return "registers and spills: unknown without ptxas (`pip install nvidia-cuda-nvcc`)"
    return "\n".join(
        f"{entry}: {used['registers']} registers, {used['spill_bytes']} bytes of register spills, "
        f"{used['shared_bytes']} bytes of static shared memory"
        for entry, used in resources.items()
    )


def _profile_json(profile: Any) -> dict[str, Any]:
    def by_line(table: dict[tuple[str, str], Any]) -> list[dict[str, Any]]:
        return [
            {"source": source, "opcode": opcode, **asdict(row)} for (source, opcode), row in table.items()
        ]

    return {
        "instructions": dict(profile.instructions.most_common()),
        "global_memory": by_line(profile.traffic),
        "shared_memory": by_line(profile.banking),
    }
