"""`tunespace doctor`"""

from dataclasses import asdict, astuple

import typer

from tunespace.cli import flags
from tunespace.cli.output import emit, table
from tunespace.environment import hidden


def doctor(json: flags.Json = False) -> None:
    """Say what this machine has and lacks. Exits with 1 if something needed is broken."""
    from tunespace.cli.diagnosis import diagnose

    with hidden("torch"):
        findings = diagnose()
    if json:
        emit({"checks": [asdict(finding) for finding in findings]})
    else:
        table(("check", "status", "detail"), map(astuple, findings))
    if any(finding.status == "broken" for finding in findings):
        raise typer.Exit(1)
