"""A plan in the forms that GitHub Actions takes: a matrix of jobs, and a summary in Markdown."""

import html
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from publisher import events
from publisher.planner.decisions import Decision
from publisher.units import format_size

Grouping = Literal["variant", "model"]

MAX_JOBS = 256


def matrix(decisions: Sequence[Decision], per: Grouping) -> list[dict[str, str]]:
    """A job for each variant or model that is not up to date. A failure is left to its own job."""
    jobs = {
        (decision.model.recipe.name, decision.tag if per == "variant" else "*"): decision.model
        for decision in decisions
        if decision.action != "skip"
    }
    if len(jobs) > MAX_JOBS and per == "variant":
        return matrix(decisions, "model")
    if len(jobs) > MAX_JOBS:
        events.notice(
            f"A workflow takes {MAX_JOBS} jobs; {len(jobs) - MAX_JOBS} models wait for the next run."
        )
    return [
        {
            "recipe": Path(os.path.relpath(model.file)).as_posix(),
            "model": name,
            "variant": variant,
            "repository": model.repository.registry.repo_id(name) or "",
        }
        for (name, variant), model in list(jobs.items())[:MAX_JOBS]
    ]


def summary(decisions: Sequence[Decision], location: str) -> str:
    behind = sum(decision.action != "skip" for decision in decisions)
    lines = [
        f"## {_text(location)}: {len(decisions) - behind} of {len(decisions)} variants up to date",
        "",
        "| Variant | Release | Released (UTC) | Size | Digest | State |",
        "|---|---|---|---|---|---|",
    ]
    for decision in sorted(decisions, key=lambda decision: decision.action == "skip"):
        release = decision.head and decision.head.ledger.release
        facts = (
            (f"r{release.number}", release.when, format_size(release.size), f"`{release.short_digest}`")
            if release
            else ("",) * 4
        )
        mark = {"skip": "", "fail": "**failed:** "}.get(decision.action, "**behind:** ")
        cells = (f"`{decision.model.recipe.name}:{decision.tag}`", *facts, mark + _text(decision.reason))
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]|~$]", r"\\\g<0>", html.escape(" ".join(text.split()), quote=False))
