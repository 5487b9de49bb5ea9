"""A plan in the forms that GitHub Actions takes: a matrix of jobs, and a summary in Markdown."""

import html
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from publisher import events
from publisher.errors import PublisherError
from publisher.planner.decisions import Decision
from publisher.planner.selection import SelectedModel
from publisher.planner.totals import Totals
from publisher.units import format_size

Grouping = Literal["variant", "model"]

MAX_JOBS = 256


def outputs(decisions: Sequence[Decision], per: Grouping) -> str:
    """For $GITHUB_OUTPUT: the matrices `builds` and `overviews`.

    A variant that could not be planned gets a job too, which fails without stopping the others.
    """
    behind = [decision for decision in decisions if decision.action != "skip"]
    busy = {decision.model.recipe.name: decision.model for decision in behind}
    if per == "variant" and len(behind) <= MAX_JOBS:
        builds = [(decision.model, decision.tag) for decision in behind]
    else:
        builds = [(model, "*") for model in busy.values()]
    models = {decision.model.recipe.name: decision.model for decision in decisions}
    idle = [model for name, model in models.items() if name not in busy]
    overviews = [(model, "*") for model in (*busy.values(), *filter(_overview_is_behind, idle))]
    return f"builds={json.dumps(_matrix(builds))}\noverviews={json.dumps(_matrix(overviews))}"


def _overview_is_behind(model: SelectedModel) -> bool:
    try:
        return model.update_overview(dry_run=True)
    except PublisherError:
        return True


def _matrix(jobs: list[tuple[SelectedModel, str]]) -> list[dict[str, str]]:
    if len(jobs) > MAX_JOBS:
        events.notice(f"A matrix takes {MAX_JOBS} jobs; {len(jobs) - MAX_JOBS} more wait for the next run.")
    return [
        {
            "recipe": Path(os.path.relpath(model.file)).as_posix(),
            "model": model.recipe.name,
            "variant": variant,
            "repository": model.repository.registry.repo_id(model.recipe.name) or "",
        }
        for model, variant in jobs[:MAX_JOBS]
    ]


def summary(decisions: Sequence[Decision], totals: Totals, location: str) -> str:
    behind = sum(decision.action != "skip" for decision in decisions)
    lines = [
        f"## {_text(location)}: {len(decisions) - behind} of {len(decisions)} variants up to date",
        "",
        "| Variant | Release | Released (UTC) | Size | Digest | State |",
        "|---|---|---|---|---|---|",
    ]
    for decision in sorted([*decisions, *totals.dropped], key=lambda decision: decision.action == "skip"):
        release = decision.head and decision.head.ledger.release
        facts = (
            (f"r{release.number}", release.when, format_size(release.size), f"`{release.short_digest}`")
            if release
            else ("",) * 4
        )
        mark = {"skip": "", "fail": "**failed:** ", "dropped": "**dropped:** "}.get(
            decision.action, "**behind:** "
        )
        cells = (f"`{decision.model.recipe.name}:{decision.tag}`", *facts, mark + _text(decision.reason))
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join([*lines, "", *totals.sentences()])


def _text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]|~$]", r"\\\g<0>", html.escape(" ".join(text.split()), quote=False))
