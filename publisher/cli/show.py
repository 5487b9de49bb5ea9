"""publisher show"""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from publisher.cli.options import json_option
from publisher.cli.registry_options import from_option
from publisher.cli.render import echo, print_json, print_table
from publisher.units import format_size

if TYPE_CHECKING:
    from publisher.artifact.manifest import Manifest


@click.command()
@click.argument("subject", metavar="DIR_OR_REF")
@from_option
@click.option("--card", is_flag=True, help="Print the model card.")
@json_option
def command(subject: str, source: str | None, card: bool, as_json: bool) -> None:
    """Show a release: its inputs, components, checks and history.

    \b
    Examples:
      publisher show acme/sd15-onnx:fp16-cuda
      publisher show sd15-onnx:fp32-cpu.r1 --from registry --json
    """
    from publisher.artifact.documents import CARD
    from publisher.registry.folder_or_release import manifest_of, open_folder_or_release
    from publisher.registry.listing import aliases_of, describe, history_of, state_of

    opened = open_folder_or_release(subject, source)
    manifest = manifest_of(opened)
    if card:
        data = (opened / CARD).read_bytes() if isinstance(opened, Path) else opened.document(CARD)
        echo(data.decode(errors="replace"))
    elif isinstance(opened, Path):
        print_json({"manifest": manifest.model_dump(mode="json")}) if as_json else _show(manifest, {})
    else:
        head = opened.repository.variant(opened.tag, pinned=True)
        aliases = aliases_of(head) if head.ledger.current == opened.ledger.current else []
        if as_json:
            whole = {"history": history_of(head), "manifest": manifest.model_dump(mode="json")}
            print_json(describe(opened, aliases) | whole)
            return
        _show(
            manifest, {"release": opened, "aliases": ", ".join(aliases), "signed with": opened.ledger.signer}
        )
        echo()
        rows = [
            (f"r{one.number}", one.when, format_size(one.size), one.digest, state_of(head, one))
            for one in reversed(head.ledger.releases)
        ]
        print_table(("RELEASE", "RELEASED (UTC)", "SIZE", "DIGEST", "STATE"), rows)


def _show(manifest: "Manifest", published: dict[str, object]) -> None:
    from publisher.artifact.summary import describe_precision
    from publisher.artifact.terms import Terms

    variant, origin = manifest.variant, manifest.lineage.source
    settings = [f"{variant.size[0]}x{variant.size[1]}"] if variant.size else []
    settings += [f"batch {variant.batch}"] if variant.batch else []
    settings += [f"{name} {value}" for name, value in variant.further_settings.items()]
    facts = {
        "variant": f"{manifest.name}:{manifest.tag}",
        **published,
        "digest": manifest.digest,
        "built as": ", ".join(
            [variant.precision, variant.target, variant.format, f"opset {variant.opset}", *settings]
        ),
        "onnxruntime": manifest.minimum_onnxruntime and f"{manifest.minimum_onnxruntime} or newer",
        "source": " ".join(filter(None, (origin.name, origin.file, origin.revision))),
        **{name: each.file or each.name for name, each in manifest.lineage.swaps.items()},
        "controlnets": ", ".join(
            f"{name}: {each.file or each.name}" for name, each in manifest.lineage.controlnets.items()
        ),
        "loras": ", ".join(
            f"{lora.origin.file or lora.origin.name} x {lora.scale}" for lora in manifest.lineage.loras
        ),
        "licence": manifest.license_name or manifest.license,
        "restrictions": "; ".join(Terms.of(manifest).restrictions),
        "tools": ", ".join(f"{name} {version}" for name, version in manifest.tools.items()),
    }
    echo("\n".join(f"{name:<14} {value}" for name, value in facts.items() if value) + "\n")
    rows = [
        (
            name,
            describe_precision(component.precision, [component.weights] if component.weights else []),
            format_size(sum(one.size for path, one in manifest.files.items() if path.startswith(f"{name}/"))),
            f"{component.check.relative_error:.1e} on {component.check.provider}"
            if component.check
            else "not checked",
        )
        for name, component in manifest.components.items()
    ]
    print_table(("COMPONENT", "PRECISION", "SIZE", "RELATIVE ERROR"), rows)
