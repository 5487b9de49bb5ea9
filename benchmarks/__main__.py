"""Times publisher beside its peers in one run, and prints the tables of docs/benchmarks.md."""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.commands import time_commands
from benchmarks.report import chart, grid, table
from benchmarks.suite import GROUPS, SD15_GROUPS, Suite

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("sd15", type=Path, nargs="?", help="SD1.5 in diffusers layout, with no safety checker")
parser.add_argument("--sdxl", type=Path, help="SDXL in diffusers layout")
parser.add_argument("--klein", type=Path, help="FLUX.2 klein 4B in diffusers layout")
parser.add_argument("--transformers", nargs="+", type=Path, default=[], help="models to publish in 4 bits")
parser.add_argument(
    "--intel", type=Path, default=Path(".venv-intel/bin/python"), help="optimum-intel's Python"
)
parser.add_argument("--peer", type=Path, default=Path(".venv-consumers/bin/python"), help="optimum's Python")
parser.add_argument("--work", type=Path, help="a folder on a disk with 35 GB free")
parser.add_argument("--recipes", nargs="+", type=Path, default=[], help="further recipes to time")
parser.add_argument(
    "--models", nargs="+", type=Path, default=[], help="folders or recipes to time every command on"
)
parser.add_argument("--check", choices=("none", "quick"), default="quick", help="the checks for --models")
parser.add_argument("--only", nargs="*", choices=GROUPS, default=GROUPS)
parser.add_argument("--chart", type=Path, help="an SVG file to write")
args = parser.parse_args()

rows = []
with tempfile.TemporaryDirectory(dir=args.work) as work:
    suite = Suite(
        args.sd15 and args.sd15.resolve(),
        args.sdxl and args.sdxl.resolve(),
        args.klein and args.klein.resolve(),
        [folder.resolve() for folder in args.transformers],
        args.peer.absolute(),
        args.intel.absolute(),
        Path(work).resolve(),
        args.recipes,
    )
    for group in (each for each in args.only if args.sd15 or each not in SD15_GROUPS):
        for row in getattr(suite, group)():
            rows.append(row)
            print(table([row]).rpartition("\n")[2], file=sys.stderr, flush=True)
    columns = {
        model.stem: dict(time_commands(model.resolve(), Path(work), args.check)) for model in args.models
    }
print(table(rows))
if columns:
    print(f"\n{grid(columns)}")
if args.chart:
    args.chart.write_text(chart(rows), encoding="utf-8")
