"""Writes the record of the GPU's answers: `python -m tests.differential.record [SUITE]...`."""

import json
from pathlib import Path

import click
import numpy as np

from ptxgen.errors import PtxgenError
from tests.differential.case import SUITES, cases, record_path


@click.command()
@click.argument("suites", nargs=-1, type=click.Choice(SUITES))
@click.option(
    "--raw",
    type=click.Path(file_okay=False, exists=True, path_type=Path),
    help="Also save every answer in full in this folder, to look into a difference without the GPU.",
)
def main(suites, raw):
    """Run the cases of each suite (all by default) on an sm_90 GPU, and record their answers."""
    for suite in suites or SUITES:
        record_path(suite).parent.mkdir(exist_ok=True)
        record, everything = {}, {}
        for case in cases(suite):
            try:
                answers = case.run("cuda")
            except PtxgenError as error:
                raise click.ClickException(f"{suite}, {case.name}: {error}") from error
            record[case.name] = case.summarise(answers)
            everything |= {f"{case.name}/{name}": answer for name, answer in answers.items()}
        draft = record_path(suite).with_suffix(".draft")
        draft.write_text(json.dumps(record, indent=0) + "\n")
        draft.replace(record_path(suite))
        if raw:
            np.savez_compressed(raw / suite, **everything)
        click.echo(f"{suite}: {len(everything)} answers from {len(record)} programs")


if __name__ == "__main__":
    main()
