"""The little that the front page and `pull --auto` need to know of a variant and of its recipe."""

from typing import Self

from publisher.artifact.equal_files import distinct_size
from publisher.artifact.manifest import STATED_FIELDS, Manifest, Record, VariantRecord
from publisher.cache import key_of

STAND_IN = "the CPU as a stand-in"
_ORIGIN_FIELDS = {"lineage", "notes", "gated", *STATED_FIELDS}


def weights_of(variant: VariantRecord) -> list[str]:
    """The formats of weights in blocks that its recipe asked for."""
    stated = variant.further_settings.get("weights")
    formats = stated.values() if isinstance(stated, dict) else [stated]
    return sorted({str(each) for each in formats if each not in (None, "float")})


def describe_precision(precision: str, weights: list[str]) -> str:
    return f"{precision} with {' and '.join(weights)} weights" if weights else precision


class Summary(Record):
    """A variant in brief.

    `size` is that of its download. `checked_on` names where its checks ran. `origins` is equal for variants
    of one lineage and licence.
    """

    tag: str
    variant: VariantRecord
    components: tuple[str, ...]
    size: int
    minimum_onnxruntime: str | None
    repacked: bool
    checked_on: tuple[str, ...]
    origins: str

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        checks = [record.check for record in manifest.components.values() if record.check]
        return cls(
            tag=manifest.tag,
            variant=manifest.variant,
            components=tuple(manifest.components),
            size=distinct_size(manifest.files.values()),
            minimum_onnxruntime=manifest.minimum_onnxruntime,
            repacked=manifest.repacked,
            checked_on=tuple(sorted({check.provider if check.native else STAND_IN for check in checks})),
            origins=key_of(manifest.model_dump(mode="json", include=_ORIGIN_FIELDS)),
        )


class Frame(Record):
    """What a recipe adds to the front page. `body` is Markdown, with a mark for each standard section."""

    body: str
    tags: tuple[str, ...] = ()
    publisher_url: str | None = None
