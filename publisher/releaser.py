"""Publishing: plan, prove write access, then build, check and release one variant after another."""

import functools
import itertools
import shlex
from collections.abc import Generator, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from typing import Literal

from publisher import events
from publisher.artifact.bundle import Bundle
from publisher.artifact.documents import MANIFEST, SIGNATURE, documents_of, parse_manifest
from publisher.artifact.ledger import NAMESPACE_MARK, Release
from publisher.artifact.manifest import Manifest
from publisher.artifact.parallel import Workers, results_of
from publisher.artifact.signing import Signer
from publisher.artifact.terms import Terms
from publisher.build_key import require_tools
from publisher.errors import PublisherError
from publisher.planner.cards import card_of, description_of, own_card
from publisher.planner.costs import files_sent, source_estimate
from publisher.planner.decisions import Decision, inputs_of, plan
from publisher.planner.selection import Recipes, SelectedModel, load_selection
from publisher.recipe.spec import CheckLevel
from publisher.registry.branch import settle
from publisher.registry.comparison import compare_manifests
from publisher.registry.interface import LimitError
from publisher.registry.overview import files_on_main
from publisher.registry.reference import Destination
from publisher.registry.releases import Offer, describe, release
from publisher.registry.visibility import may_start_public, require_choice

Status = Literal["released", "updated", "unchanged", "planned", "failed"]

OVERVIEW = "(overview)"


@dataclass(frozen=True)
class Outcome:
    """`reference` pins the release. `drift` names the files that a rebuild from equal inputs changed.

    After a dry run, `files` are those that the variant would send.
    """

    model: str
    variant: str
    status: Status
    detail: str
    release: int | None = None
    digest: str | None = None
    reference: str | None = None
    drift: tuple[str, ...] = ()
    files: tuple[str, ...] = ()


class PublishError(PublisherError):
    """Some variants failed. `outcomes` has them, and the others too."""

    def __init__(self, outcomes: list[Outcome]) -> None:
        causes: dict[str, list[str]] = {}
        for outcome in outcomes:
            if outcome.status == "failed":
                causes.setdefault(outcome.detail, []).append(f"{outcome.model}:{outcome.variant}")
        super().__init__("\n".join(f"{', '.join(names)}: {cause}" for cause, names in causes.items()))
        self.outcomes = outcomes


@dataclass(frozen=True)
class _ReleaseSettings:
    """`limits` has the Hub's refusal once the account has reached a limit. Nothing is built after that."""

    check: CheckLevel
    rebuild: bool
    signer: Signer | None
    free_disk: bool
    limits: list[LimitError] = field(default_factory=list)


def publish(
    recipes: Recipes = (),
    *,
    to: Destination | None = None,
    variants: str | Sequence[str] = (),
    check: CheckLevel = "quick",
    rebuild: bool = False,
    public: bool = False,
    signer: Signer | None = None,
    unsigned: bool = False,
    overview: bool = True,
    replace_card: bool = False,
    free_disk: bool = False,
    dry_run: bool = False,
) -> list[Outcome]:
    """Bring the registry `to`, a folder or hf://NAMESPACE, up to date with the recipes or with registry.yaml.

    A non-commercial or gated model becomes public only with `public` and its recipe among `recipes`.
    Every variant gets its turn; PublishError is raised at the end if any failed.
    """
    job = load_selection(recipes, to, variants, public)
    decisions = plan(job, check=check, rebuild=rebuild, signer=signer, unsigned=unsigned)
    work = [list(group) for _, group in itertools.groupby(decisions, lambda one: one.model.recipe.name)]
    if signer and any(decision.action == "build" for decision in decisions):
        signer.identity  # noqa: B018 (it raises if there is none)
    outcomes: list[Outcome] = []
    settings = _ReleaseSettings(check, rebuild, signer, free_disk)
    if dry_run:
        for group in work:
            outcomes += _dry_run(_permitted(group, dry_run=True), settings, overview, replace_card)
    else:
        # All access is proved first, so that a refusal is not heard of only after an hour of building.
        for group in [_permitted(group) for group in work]:
            model = group[0].model
            outcomes += _carry_out(model, group, settings)
            if overview and not settings.limits:
                outcomes += _refresh_overview(model, group, replace_card)
    if any(outcome.status == "failed" for outcome in outcomes):
        raise PublishError(outcomes)
    return outcomes


def _has_work(decision: Decision) -> bool:
    return decision.action not in ("skip", "fail")


def _starts_public(decisions: list[Decision], *, dry_run: bool) -> bool:
    """Whether a new repository is to be public. Refuses a public one that the model must stay out of.

    A swapped network can change the family, so each release is held to its terms again.
    """
    model = decisions[0].model
    lineage = next((one.lineage for one in decisions if one.action == "build"), None)
    if model.is_chosen_public or lineage is None:
        return model.public
    terms = Terms(model.recipe.license_name or model.recipe.license, lineage, lineage.family)
    require_choice(model.repository, [terms], _choice_for(model))
    if (
        not model.public
        or model.repository.refs.branches
        or not model.repository.registry.repo_id(model.recipe.name)
    ):
        return False
    if terms.own_family is None and not dry_run:
        terms = replace(terms, family=_family_of(model))
    return may_start_public(model.repository, terms, _choice_for(model))


def _family_of(model: SelectedModel) -> str | None:
    """Downloads a single file, which the build needs anyway. The build reports a source that is unusable."""
    with suppress(PublisherError):
        require_tools(model.recipe, model.tags)
        from publisher.sources.survey import survey

        return survey(model.recipe.source).family
    return None


def _choice_for(model: SelectedModel) -> str:
    return f"publish {shlex.quote(str(model.file))} --to {model.repository.registry.location} --public"


def _permitted(decisions: list[Decision], *, dry_run: bool = False) -> list[Decision]:
    model = decisions[0].model
    try:
        is_public = _starts_public(decisions, dry_run=dry_run)
        if any(map(_has_work, decisions)) and not dry_run:
            model.repository.registry.prepare(model.recipe.name, is_public)
    except PublisherError as error:
        if len(decisions) > 1:
            events.notice(f"Nothing of {model.repository} will be built: it cannot be written to.")
        return [Decision(model, one.tag, "fail", str(error)) if _has_work(one) else one for one in decisions]
    return decisions


def _outcome(
    decision: Decision, status: Status, detail: str, made: Release | None = None, drift: tuple[str, ...] = ()
) -> Outcome:
    name, made = decision.model.recipe.name, made or (decision.head.ledger.release if decision.head else None)
    if made is None or status in ("failed", "planned"):
        return Outcome(name, decision.tag, status, detail)
    reference = f"{decision.model.repository}:{decision.tag}@{made.digest}"
    return Outcome(name, decision.tag, status, detail, made.number, made.digest, reference, drift)


def _foreseen(decision: Decision) -> Outcome:
    if _has_work(decision):
        return _outcome(decision, "planned", f"{decision.action}: {decision.reason}")
    return _outcome(decision, "failed" if decision.action == "fail" else "unchanged", decision.reason)


def _dry_run(
    decisions: list[Decision], settings: _ReleaseSettings, overview: bool, replace_card: bool
) -> list[Outcome]:
    model, source = decisions[0].model, None
    try:
        source = source_estimate(decisions)
    except (PublisherError, OSError) as error:
        decisions = [
            Decision(model, one.tag, "fail", str(error)) if one.reads_source else one for one in decisions
        ]
    signed = bool(settings.signer)
    outcomes = [
        replace(_foreseen(one), files=files_sent(one, source, settings.check, signed=signed))
        for one in decisions
    ]
    try:
        is_behind = overview and model.update_overview(replace_card=replace_card, dry_run=True)
    except (PublisherError, OSError) as error:
        return [*outcomes, Outcome(model.recipe.name, OVERVIEW, "failed", str(error))]
    if is_behind or (overview and any(outcome.status == "planned" for outcome in outcomes)):
        outcomes.append(
            Outcome(
                model.recipe.name,
                OVERVIEW,
                "planned",
                "the main branch",
                files=files_on_main(model.repository),
            )
        )
    return outcomes


def _carry_out(model: SelectedModel, decisions: list[Decision], settings: _ReleaseSettings) -> list[Outcome]:
    outcomes = {one.tag: _touch_up(one) for one in decisions if not one.reads_source}
    builds = {one.tag: one for one in decisions if one.reads_source}
    releases: dict[str, Future[Outcome]] = {}
    bundles = _build(model, list(builds.values()), settings)
    # Closing them lets the cache drop their files, so that comes after the last upload.
    with closing(bundles), Workers(1) as uploader:
        try:
            for number in range(1, len(builds) + 1):
                if settings.limits:
                    raise settings.limits[0]
                tag, built = next(bundles)
                results_of(list(releases.values())[-1:])
                finish = functools.partial(_release, builds[tag], built, settings)
                # A variant goes up while the next is built, unless that takes disk space that is short,
                # or rewrites cached files that both share.
                if settings.free_disk or settings.rebuild or number == len(builds):
                    outcomes[tag] = finish()
                else:
                    releases[tag] = uploader.submit(finish)
        except (PublisherError, OSError) as error:
            outcomes = {tag: _outcome(one, "failed", str(error)) for tag, one in builds.items()} | outcomes
        outcomes |= zip(releases, results_of(list(releases.values())), strict=True)
    return [outcomes[decision.tag] for decision in decisions]


def _build(
    model: SelectedModel, decisions: list[Decision], settings: _ReleaseSettings
) -> Generator[tuple[str, Bundle | PublisherError], None, None]:
    from publisher.builder import building

    lineage, tags = decisions[0].lineage, [decision.tag for decision in decisions]
    assert lineage is not None
    to_redraw = {one.tag: one.head for one in decisions if one.head and one.action == "samples"}
    yield from building.build_bundles(
        model.recipe, tags, lineage, check=settings.check, rebuild=settings.rebuild, to_redraw=to_redraw
    )


def _touch_up(decision: Decision) -> Outcome:
    model, head = decision.model, decision.head
    try:
        if head and decision.action == "card":
            manifest, documents = description_of(model, head.manifest)
            describe(model.repository, head, documents, _portable_card(model, manifest))
            return _outcome(decision, "updated", decision.reason)
        if head and decision.action == "tag":
            settle(model.repository, decision.tag)
            return _outcome(decision, "released", "finished an interrupted release")
    except (PublisherError, OSError) as error:
        return _outcome(decision, "failed", str(error))
    return _foreseen(decision)


def _portable_card(model: SelectedModel, manifest: Manifest) -> str:
    return card_of(model, manifest, f"{NAMESPACE_MARK}/{manifest.name}")


def _release(decision: Decision, built: Bundle | PublisherError, settings: _ReleaseSettings) -> Outcome:
    if isinstance(built, PublisherError):
        events.notice(f"{decision.model.recipe.name}:{decision.tag} failed, and is not published.")
        return _outcome(decision, "failed", str(built))
    from publisher.builder.store import finish

    model = decision.model
    try:
        if not model.is_chosen_public:
            require_choice(model.repository, [Terms.of(built.manifest)], _choice_for(model))
        effect, made = release(model.repository, _offer(decision, built, settings), repair=settings.rebuild)
    except (PublisherError, OSError) as error:
        settings.limits.extend([error] if isinstance(error, LimitError) else [])
        return _outcome(decision, "failed", str(error))
    finally:
        finish(built, free_disk=settings.free_disk)
    if effect == "withdrawn":
        return _outcome(decision, "unchanged", f"the same files as r{made.number}, which was rolled back")
    if effect == "same digest" and decision.action == "samples":
        return _outcome(decision, "updated", decision.reason, made)
    if effect == "same digest":
        return _outcome(decision, "unchanged", f"{decision.reason}; the same files as r{made.number}", made)
    drift = _drift(decision, built.manifest)
    detail = f"drift: the same inputs gave other bytes in {', '.join(drift)}" if drift else decision.reason
    return _outcome(decision, "released", detail, made, drift)


def _offer(decision: Decision, bundle: Bundle, settings: _ReleaseSettings) -> Offer:
    model, manifest, signer = decision.model, bundle.manifest, settings.signer
    assert decision.lineage is not None
    documents = documents_of(manifest, own_card(model, manifest))
    parse_manifest(documents[MANIFEST])  # What a pull would refuse is never published.
    if signer:
        documents[SIGNATURE] = signer.sign(documents[MANIFEST])
    return Offer(
        manifest,
        documents,
        lambda _: bundle.contents,
        signer.identity if signer else None,
        decision.head.ledger.inputs
        if decision.head and decision.action == "samples"
        else inputs_of(model, manifest, decision.lineage, settings.check),
        _portable_card(model, manifest),
    )


def _drift(decision: Decision, built: Manifest) -> tuple[str, ...]:
    if decision.head is None or not decision.same_inputs:
        return ()
    return tuple(change.name for change in compare_manifests(decision.head.manifest, built)["files"])


def _refresh_overview(model: SelectedModel, decisions: list[Decision], replace_card: bool) -> list[Outcome]:
    """Also when no variant changed: an alias may have, or an earlier run may have stopped short of this."""
    try:
        changed = model.update_overview(replace_card=replace_card)
    except (PublisherError, OSError) as error:
        return [Outcome(model.recipe.name, OVERVIEW, "failed", str(error))]
    if changed and not any(map(_has_work, decisions)):
        return [Outcome(model.recipe.name, OVERVIEW, "updated", "the main branch or an alias changed")]
    return []
