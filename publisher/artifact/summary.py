"""The little that the overview card and `pull --auto` need to know of a variant."""

from typing import Self

from publisher.artifact.equal_files import distinct_size
from publisher.artifact.manifest import LICENSE_FIELDS, Manifest, Record, VariantRecord
from publisher.cache import key_of

STAND_IN = "the CPU as a stand-in"
_ORIGIN_FIELDS = {"lineage", "notes", "gated", *LICENSE_FIELDS}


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
