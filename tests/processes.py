"""The command line in real processes, which start warm where the system can fork."""

import contextlib
import functools
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

KILLED = 137


@functools.cache
def _context():
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    from multiprocessing import forkserver

    forkserver.set_forkserver_preload(["pytest", "tests.warm_start"])
    with contextlib.chdir(Path(__file__).parents[1]):  # Where the server finds `tests`.
        forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")


def _die_at(step, root):
    """End with no clean-up, as on SIGKILL, just before the step-th change to a file under `root`."""
    seen, changes = 0, Counter()

    def hook(event, arguments):
        nonlocal seen
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (writes or event in ("os.rename", "os.remove", "os.rmdir")) and not isinstance(arguments[0], int):
            path = Path(os.fsdecode(arguments[0])).absolute()
            changes[event, path] += 1
            # A weights file is opened once for each tensor, and the third time is like the hundredth.
            seen += path.is_relative_to(root) and path.parent.name != "locks" and changes[event, path] <= 3
            if seen == step:
                os._exit(KILLED)

    sys.addaudithook(hook)


def _run(arguments, environment, output, fake, die_at, file_limit):
    from publisher.builder import building
    from publisher.cli.main import main
    from publisher.planner import costs
    from tests import fake_builder
    from tests.hub.plugin import point_at

    os.environ.clear()
    os.environ.update(environment)
    if "HF_ENDPOINT" in environment:
        point_at(environment["HF_ENDPOINT"])
    if fake:
        building.build_bundles = fake_builder.build_bundles
        costs.estimate = fake_builder.estimate
        os.fsync, sleep = lambda _: None, time.sleep
        time.sleep = lambda seconds: sleep(seconds / 10)
    with output.open("wb") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if die_at:
        _die_at(*die_at)
    if file_limit:
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, file_limit))
    main(arguments)


class Command:
    """`die_at` is (step, folder). Past `file_limit` bytes a write fails, as on a full disk."""

    def __init__(self, *arguments, fake=True, die_at=None, file_limit=None, **environment):
        self._folder = tempfile.TemporaryDirectory()
        self._output = Path(self._folder.name, "output")
        settings = (
            list(map(str, arguments)),
            os.environ | environment,
            self._output,
            fake,
            die_at,
            file_limit,
        )
        self.process = _context().Process(target=_run, args=settings)
        self.process.start()

    def kill(self):
        self.process.kill()

    def interrupt(self):
        os.kill(self.process.pid, signal.SIGINT)

    def wait(self, seconds=180):
        """The exit status."""
        self.process.join(seconds)
        hung = self.process.is_alive()
        if hung:
            self.kill()
        self.output = self._output.read_text("utf-8") if self._output.exists() else ""
        self._folder.cleanup()
        assert not hung, self.output
        assert "Traceback" not in self.output, self.output
        return self.process.exitcode
