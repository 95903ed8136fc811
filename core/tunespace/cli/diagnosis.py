"""What this machine has and lacks. It has to work when TVM does not."""

import platform
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from tunespace.environment import SUPPORTED_TVM, unmet, version_of
from tunespace.errors import TunespaceError, summary


@dataclass(frozen=True)
class Finding:
    name: str
    status: Literal["ok", "missing", "broken"]
    """Something optional is `missing`. Something that stops tunespace from working is `broken`."""
    detail: str


def diagnose() -> list[Finding]:
    findings = [Finding("python", "ok", f"{platform.python_version()} on {sys.platform}")]
    for requirement in SUPPORTED_TVM:
        problem = unmet(requirement)
        detail = problem or str(version_of(requirement.name))
        findings.append(Finding(requirement.name, "broken" if problem else "ok", detail))
    boost = version_of("xgboost-cpu") or version_of("xgboost")
    findings.append(Finding("xgboost", "ok" if boost else "broken", boost or "not installed; run: pip install xgboost"))
    if not any(map(unmet, SUPPORTED_TVM)):
        try:
            findings += _with_tvm()
        except (TunespaceError, ImportError, OSError) as error:
            findings.append(Finding("plugins", "broken", summary(error)))
    return findings


def _with_tvm() -> Iterator[Finding]:
    from tunespace.api import Backend, Declined, NamedTarget, Target
    from tunespace.space.registry import installed
    from tunespace.space.targets import find_target, missing_packages

    registry = installed()
    for plugin in registry.plugins:
        detail = plugin.error or f"{plugin.distribution} {plugin.version}"
        yield Finding(f"plugin {plugin.name}", "broken" if plugin.error else "ok", detail)

    def finding(name: str, answer: str | Declined, *, optional: bool) -> Finding:
        if isinstance(answer, Declined):
            return Finding(name, "missing" if optional else "broken", answer.reason)
        return Finding(name, "ok", answer)

    for backend in registry.of_type(Backend):
        for name in backend.detects:
            detected = backend.detect(name)
            target: Target | None = None
            if isinstance(detected, Declined):
                yield finding(f"{name} device", detected, optional=True)
                # A named target of the same kind stands in, to show whether `check` could compile for one.
                named = (find_target(card.name, registry) for card in registry.of_type(NamedTarget))
                target = next((card for card in named if backend.serves(card)), None)
            else:
                target = find_target(name, registry)
                yield finding(f"{name} device", backend.device_name(target), optional=name != "host")
            if target is not None:
                yield finding(f"{name} compiler", backend.compiler(target), optional=name != "host")
                if packages := missing_packages(target, registry):
                    yield Finding(f"{name} rules", "missing", f"run: pip install {' '.join(packages)}")
