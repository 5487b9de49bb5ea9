"""For each variant: build it, touch it up or leave it, and the reason."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, get_args

from publisher import build_key
from publisher.artifact.documents import CARD
from publisher.artifact.manifest import Lineage, Manifest, VariantRecord
from publisher.artifact.signing import Signer
from publisher.cache import key_of
from publisher.errors import PublisherError, RegistryError, VerificationError
from publisher.planner.cards import has_stated_fields, is_own_card
from publisher.planner.selection import SelectedModel, Selection
from publisher.recipe.spec import CheckLevel
from publisher.registry.branch import require_free_name, require_own_branch
from publisher.registry.comparison import changes_between
from publisher.registry.reference import release_tag
from publisher.registry.repository import Snapshot
from publisher.sources.locations import pinning
from publisher.units import format_list

Action = Literal["build", "samples", "card", "tag", "skip", "fail", "dropped"]

_LEVELS: tuple[CheckLevel, ...] = get_args(CheckLevel)


@dataclass(frozen=True)
class Decision:
    """`card` replaces the card alone; `tag` ends an interrupted release. `head` is what is published.

    `samples` draws the card's pictures again with the published graphs.
    A `dropped` variant is offered and is no longer in its recipe. `plan` names it, and nothing acts on it.
    """

    model: SelectedModel
    tag: str
    action: Action
    reason: str
    lineage: Lineage | None = None
    head: Snapshot | None = None
    same_inputs: bool = False

    @property
    def reads_source(self) -> bool:
        return self.action in ("build", "samples")

    def as_json(self) -> dict[str, object]:
        release = self.head and self.head.ledger.release
        return {
            "model": self.model.recipe.name,
            "variant": self.tag,
            "action": self.action,
            "reason": self.reason,
            "release": release and release.number,
            "digest": release and release.digest,
        }


def plan(
    job: Selection,
    *,
    check: CheckLevel = "quick",
    rebuild: bool = False,
    signer: Signer | None = None,
    unsigned: bool = False,
) -> list[Decision]:
    """A model that cannot be pinned fails alone. `unsigned` lets an unsigned build follow a signed one."""
    is_signer = signer.recognizer() if signer else None
    job.registry.each(lambda model: model.repository.refs, job.models)
    lineages = {model.recipe.name: _pin(model) for model in job.models}

    def decide(place: tuple[SelectedModel, str]) -> Decision:
        model, tag = place
        lineage, head = lineages[model.recipe.name], None
        try:
            head = model.repository.head(tag)
            if head and head.ledger.retired and tag not in model.named:
                again = f"remove it from the recipe, or offer it again with `publish --variant {tag}`"
                return Decision(model, tag, "skip", f"retired: {again}")
            if isinstance(lineage, Exception):
                return Decision(model, tag, "fail", str(lineage), head=head)
            require_free_name(model.repository, tag, model.aliases)
            if head is None:
                require_own_branch(model.repository, tag)
                return Decision(model, tag, "build", "not published yet", lineage)
            # Without the tools, their versions would seem to have changed.
            build_key.require_tools(model.recipe, [tag])
            same_inputs = _has_same_inputs(model, head, lineage)
            action, reason = _compare(model, head, lineage, same_inputs, check, is_signer)
            if rebuild and action != "build":
                action, reason = "build", "--rebuild"
            if action == "build" and head.ledger.signer and not (signer or unsigned):
                raise RegistryError(
                    f"{head} is signed, and an unsigned build would break the pulls that require its signer. "
                    "Give --sign-key or --sigstore, or --unsigned if that is meant."
                )
            return Decision(model, tag, action, reason, lineage, head, same_inputs)
        except PublisherError as error:
            return Decision(model, tag, "fail", str(error), head=head)

    return job.registry.each(decide, [(model, tag) for model in job.models for tag in model.tags])


def _pin(model: SelectedModel) -> Lineage | Exception:
    try:
        return pinning.pin(model.recipe)
    except (PublisherError, OSError) as error:
        return error


def inputs_of(
    model: SelectedModel, manifest: Manifest, lineage: Lineage, check: CheckLevel
) -> dict[str, str]:
    """A hash of each part of the variant's build key. `manifest` is that of a build from the same source."""
    source_parts = build_key.source_parts_of(manifest.build_key)
    parts = build_key.key_parts(model.recipe, manifest.tag, lineage, check, source_parts)
    return {name: key_of(part) for name, part in parts.items()}


def _check_level(manifest: Manifest) -> CheckLevel:
    """Give the level of its checks. One that only a newer publisher knows proves nothing to this one."""
    return next((level for level in _LEVELS if level == manifest.check), "none")


def _has_same_inputs(model: SelectedModel, head: Snapshot, lineage: Lineage) -> bool:
    """Whether the recipe still gives the published build key, the level of its checks aside."""
    try:
        level = _check_level(head.manifest)
        return build_key.is_current(head.manifest.build_key, model.recipe, head.tag, lineage, level)
    except VerificationError:
        return False


def _compare(
    model: SelectedModel,
    head: Snapshot,
    lineage: Lineage,
    same_inputs: bool,
    check: CheckLevel,
    is_signer: Callable[[str | None], bool] | None,
) -> tuple[Action, str]:
    if head.ledger.retired:
        return "build", "retired, and named to be offered again"
    try:
        manifest = head.manifest
    except VerificationError:
        return "build", "the published manifest is damaged"
    ledger, tag = head.ledger, head.tag

    # A release that passed a stricter check than the one asked for will do.
    enough = _LEVELS[_LEVELS.index(check) :]
    if not same_inputs or manifest.check not in enough:
        for held in () if same_inputs else ledger.withdrawn:
            if any(
                build_key.is_current(key, model.recipe, tag, lineage, level)
                for key in held.build_keys
                for level in enough
            ):
                undo = f"publisher rollback {model.repository.arguments_for(release_tag(tag, held.number))}"
                return "skip", f"r{held.number} was rolled back to r{ledger.current}; `{undo}` restores it"
        return "build", _what_changed(model, head, lineage, check)
    # Only a build is signed: signing what the registry serves would vouch for whoever can write to it.
    if is_signer and not is_signer(ledger.signer):
        return "build", "signed by another signer" if ledger.signer else "not signed yet"
    # A run without checks draws nothing, and leaves the published pictures alone.
    if check != "none" and manifest.samples_key != build_key.samples_key(model.recipe):
        return "build" if ledger.signer else "samples", "the samples changed"
    if not has_stated_fields(model, manifest):
        return (
            "build" if ledger.signer else "card"
        ), "the licence or the base model changed"  # A signature covers those.
    if not is_own_card(model, manifest, ledger.documents.get(CARD)):
        return "card", "the card changed"
    if not head.is_tagged:
        return "tag", f"r{ledger.current} is committed and not yet tagged"
    # A branch that is past its release's tag may have been edited on the Hub's site, which pulls refuse.
    if head.commit != model.repository.refs.tags[release_tag(tag, ledger.current)]:
        try:
            head.document(CARD)
        except VerificationError as error:
            return "fail", f"{error} Text of your own belongs in the recipe's `card`."
    return "skip", f"r{ledger.current} is up to date"


def _what_changed(model: SelectedModel, head: Snapshot, lineage: Lineage, check: CheckLevel) -> str:
    def facts(manifest: Manifest) -> dict[str, object]:
        fields = manifest.model_dump(mode="json", include={"lineage", "variant", "tools", "check"})
        return {**fields.pop("lineage"), **fields.pop("variant"), **fields}

    level = max(check, _check_level(head.manifest), key=_LEVELS.index)
    variant = VariantRecord.of(model.recipe.variants[head.tag])
    wanted = {"lineage": lineage, "variant": variant, "check": level}
    after = head.manifest.model_copy(update=wanted | {"tools": build_key.tools_for(model.recipe, head.tag)})
    changes = changes_between(facts(head.manifest), facts(after))
    told = [
        f"{change.name.removesuffix('.fingerprint')} changed"
        if change.name.endswith(".fingerprint")
        else f"{change.name} {_brief(change.old)} -> {_brief(change.new)}"
        for change in changes
    ]
    inputs = inputs_of(model, head.manifest, lineage, level)
    told = told or [f"{name} changed" for name in inputs if inputs[name] != head.ledger.inputs.get(name)]
    return format_list(told, 4) or "the build key changed"


def _brief(value: object) -> str:
    text = "none" if value is None else str(value)
    return text if len(text) < 40 else f"{text[:12]}..."
