"""The costs of a whole plan, and the variants that it leaves behind."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from publisher import events
from publisher.errors import PublisherError
from publisher.planner.costs import FREE_PRIVATE_STORAGE, Cost, costs_of
from publisher.planner.decisions import Decision
from publisher.recipe.spec import CheckLevel
from publisher.units import format_size

# Asking for a model's size is a request, and a free account has 1000 in five minutes.
_MOST_MODELS_ASKED = 100


@dataclass
class Totals:
    """In bytes. `stored` is what each model will take in the registry; `private` is the part on the Hub.

    `costs` is by model and tag. `dropped` has the variants that are offered and that their recipes lack.
    """

    download: int = 0
    upload: int = 0
    stored: dict[str, int] = field(default_factory=dict)
    private: int = 0
    costs: dict[tuple[str, str], Cost] = field(default_factory=dict)
    dropped: list[Decision] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)

    def sentences(self) -> list[str]:
        told = [
            f"Estimated: {format_size(self.download)} to download, at most {format_size(self.upload)} to "
            f"upload, and {format_size(sum(self.stored.values()))} stored after that."
        ]
        if self.unknown:
            told.append(f"That leaves out {', '.join(self.unknown)}, whose sources could not be listed.")
        if self.private > FREE_PRIVATE_STORAGE:
            told.append(
                f"A free Hub account has {format_size(FREE_PRIVATE_STORAGE)} for private repositories, "
                "old releases included."
            )
        return told


def totals_of(decisions: Sequence[Decision], check: CheckLevel) -> Totals:
    totals = Totals()
    groups = [list(group) for _, group in itertools.groupby(decisions, lambda one: one.model.recipe.name)]
    read = functools.partial(_of_model, check=check, ask_size=len(groups) <= _MOST_MODELS_ASKED)
    figures = decisions[0].model.repository.registry.each(read, groups) if groups else []
    for group, (costs, held, dropped) in zip(groups, figures, strict=True):
        model, upload = group[0].model, sum(cost.upload for cost in costs.values())
        totals.costs |= {(model.recipe.name, tag): cost for tag, cost in costs.items()}
        totals.download += max((cost.download for cost in costs.values()), default=0)
        totals.upload += upload
        if not costs and any(decision.reads_source for decision in group):
            totals.unknown.append(model.recipe.name)
        totals.stored[model.recipe.name] = held + upload
        if model.repository.registry.repo_id(model.recipe.name) and not model.public:
            totals.private += held + upload
        for tag in dropped:
            reason = f"not in the recipe; `publisher retire {model.repository.arguments_for(tag)}` ends it"
            totals.dropped.append(Decision(model, tag, "dropped", reason, head=model.repository.head(tag)))
    return totals


def _of_model(
    decisions: list[Decision], check: CheckLevel, ask_size: bool
) -> tuple[dict[str, Cost], int, list[str]]:
    """The cost of each build, the bytes that are stored now, and the variants that the recipe has dropped."""
    model, costs, held, dropped = decisions[0].model, {}, None, []
    repository = model.repository
    try:
        if len(model.tags) == len(model.recipe.variants):
            dropped = list(repository.offered(repository.refs.branches.keys() - model.recipe.variants.keys()))
        if ask_size and repository.refs.branches:
            held = repository.registry.stored_size(repository.model)
        costs = costs_of(decisions, check)
    except PublisherError as error:
        events.notice(f"The costs of {repository} are not known: {error}")
    if held is None:
        # Too high where releases share files.
        releases = (one for decision in decisions if decision.head for one in decision.head.ledger.releases)
        held = sum(release.size for release in releases)
    return costs, held, dropped
