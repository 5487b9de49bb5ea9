"""Serve an empty Hub until interrupted: python -m tests.hub [--port N] [--seed acme/model=FOLDER]"""

import argparse
import contextlib
import signal
import sys
import tempfile
import threading
from pathlib import Path

from tests.hub import Hub

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--port", type=int, default=0)
parser.add_argument("--folder", help="where to keep the files while it runs; default: the temporary folder")
parser.add_argument("--seed", action="append", default=[], metavar="REPO=FOLDER")
arguments = parser.parse_args()

signal.signal(signal.SIGTERM, signal.default_int_handler)
with (
    contextlib.suppress(KeyboardInterrupt),
    tempfile.TemporaryDirectory(dir=arguments.folder) as folder,
    Hub(folder, arguments.port) as hub,
):
    for seed in arguments.seed:
        repo_id, _, source = seed.partition("=")
        hub.seed(repo_id, Path(source))
    sys.stdout.write(f"export {' '.join(f'{name}={value}' for name, value in hub.environment.items())}\n")
    sys.stdout.flush()
    threading.Event().wait()
