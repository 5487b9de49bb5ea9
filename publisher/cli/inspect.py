from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from publisher.cli.options import json_option
from publisher.cli.render import echo, print_json
from publisher.errors import require_extra
from publisher.targets.providers import TARGETS
from publisher.units import format_size

if TYPE_CHECKING:
    from publisher.inspection.reports import Inspection

# SDXL's text encoders have dozens of outputs that differ only in their number.
_MOST_PORTS = 8


def _print_report(report: "Inspection") -> None:
    echo(report.path)
    weights = ", ".join(f"{format_size(size)} {dtype}" for dtype, size in report.weights.items())
    echo(f"  graph    opset {report.opset}, IR {report.ir_version}, {report.nodes} nodes")
    echo(f"  weights  {weights or 'none'}")
    echo(f"  fused    {', '.join(f'{count} {name}' for name, count in report.fused.items()) or 'none'}")
    for kind, ports in (("input", report.inputs), ("output", report.outputs)):
        for port in ports[:_MOST_PORTS]:
            echo(f"  {kind:<8} {port.name}: {port.dtype} [{', '.join(map(str, port.shape))}]")
        if len(ports) > _MOST_PORTS:
            echo(f"  {kind:<8} and {len(ports) - _MOST_PORTS} more, to {ports[-1].name}")
    for finding in report.findings:
        echo(f"  {finding.level:<8} {finding.problem}.\n{'':11}{finding.effect} {finding.remedy}")
    if not report.findings:
        echo(f"  ok       Nothing stands in the way on {report.target}.")


@click.command("inspect")
@click.argument("path", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--target",
    type=click.Choice(list(TARGETS), case_sensitive=False),
    help="Where it should run. Default: an artifact's own target, and else cpu.",
)
@json_option
def command(path: Path, target: str | None, as_json: bool) -> None:
    """Say what an ONNX file or folder is and what will go wrong with it, without loading its weights.

    Exits with 1 if a graph would not load or would give wrong results.

    \b
    Examples:
      publisher inspect out/fp16-cuda
      publisher inspect unet/model.onnx --target directml
    """
    require_extra("inspect", "onnx", "onnx_ir")
    from publisher.inspection.reports import inspect_path

    reports = inspect_path(path, target)
    if as_json:
        ports = ("inputs", "outputs")
        print_json(
            [
                asdict(report)
                | {side: [port.model_dump() for port in getattr(report, side)] for side in ports}
                for report in reports
            ]
        )
    else:
        for report in reports:
            _print_report(report)
    if any(finding.level == "error" for report in reports for finding in report.findings):
        raise SystemExit(1)
