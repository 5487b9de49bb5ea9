"""Real processes that are killed, interrupted, short of disk, or racing."""

import itertools
import os
import random
import shutil
import sys
import threading
from pathlib import Path

import pytest

from publisher.errors import PublisherError, VerificationError
from publisher.releaser import PublishError
from tests.processes import KILLED, Command

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and limits")
SIZE = 50_000
strides = pytest.mark.parametrize("stride", [pytest.param(1, marks=pytest.mark.slow), 5], ids=["all", "some"])


def run_to_step(site, step, *arguments, after=False):
    """Whether the command was killed: at its step-th write to the Hub, or else change to a file."""
    if not site.hub or arguments[0] == "pull":
        command = Command(*arguments, die_at=(step, Path.cwd()))
    else:
        writes, started = itertools.count(1), threading.Event()

        def fault(request):
            if request.route in ("create_repo", "branch", "upload", "commit", "tag") and next(writes) == step:
                started.wait()
                command.kill()
                return "lost" if after else "cut"
            return None

        site.hub.fault = fault
        command = Command(*arguments)
        started.set()
    status = command.wait()
    if site.hub:
        with site.hub.lock:
            site.hub.fault = None
    assert status in (0, KILLED, -9, -15), command.output
    return status != 0


def weights_in(site):
    return {name: at for name, at in site.stored().items() if site.blob(name).stat().st_size == SIZE}


def assert_no_orphans(site):
    assert [path for path in Path().rglob("*") if ".partial" in path.name] == []
    if not site.hub:
        assert {path.name for path in Path(site.to, site.model).iterdir()} <= {"blobs", "lock", "refs.json"}
    releases = [(head.tag, one) for head in site.repository.variants() for one in head.ledger.releases]
    assert {f"{tag}.r{one.number}" for tag, one in releases if not one.removed} == site.refs.tags.keys()


@pytest.mark.parametrize("first", [True, False], ids=["first release", "later release"])
@strides
def test_a_kill_at_each_step_of_a_publish(site, first, stride):
    moments = [False, True] if site.hub else [False]
    for step in itertools.count(stride, stride):
        for after in moments:
            site.model = f"model-{step}-{after}"
            if not first:
                site.publish(1)
            recipe = site.write_recipe(2)
            killed = run_to_step(site, step, "publish", recipe, "--to", site.to, after=after)
            if site.repository.head("fp32-cpu"):
                assert site.served() in (1, 2)
            else:
                assert first
            repo = site.hub and site.hub.repos.get(f"acme/{site.model}")
            finished = set(repo.uploaded if repo else ()) if site.hub else weights_in(site)
            log = len(site.hub.log) if site.hub else 0

            assert site.publish(2).release == (1 if first else 2)
            assert site.served() == 2
            assert site.repository.index().overview
            assert_no_orphans(site)
            if site.hub:
                assert not finished & {request.stored for request in site.hub.log[log:]}
            else:
                assert finished.items() <= weights_in(site).items()
        if not killed:
            break
    assert step > 4


@strides
def test_a_kill_at_each_step_of_a_pull(site, stride):
    site.publish(1), site.publish(2)
    for step in itertools.count(stride, stride):
        site.pull(":fp32-cpu.r1")
        killed = run_to_step(site, step, "pull", "demo:fp32-cpu", "--from", site.to, "-o", "out")
        # Between its two renames the folder is absent; it is never a mixture.
        assert not Path("out").exists() or site.revision_in("out") in (1, 2)
        held = [path for path in Path().rglob("unet/weights.pb") if path.stat().st_size == SIZE]
        finished = len(held) > 1 or (Path("out").exists() and site.revision_in("out") == 2)
        log = len(site.hub.log) if site.hub else 0

        assert site.revision_in(site.pull()) == 2
        assert_no_orphans(site)
        if site.hub:
            assert sum(one.sent for one in site.hub.log[log:] if one.route == "download") == (
                0 if finished else SIZE
            )
        if not killed:
            break
    assert step > 10


def stall_second_half(hub, route):
    """An event that is set once a request for weights hangs."""
    hanging = threading.Event()

    def fault(request):
        large = int(request.headers.get("Content-Length", 0)) > 2**20
        if request.route == route and (
            large or (route == "download" and hub.blobs.path(request.path[-64:]).stat().st_size > 2**20)
        ):
            hanging.set()
            return "stall"
        return None

    hub.fault = fault
    return hanging


@posix_only
@pytest.mark.parametrize(
    "variants", [["fp32-cpu"], ["fp32-cpu", "fp16-cuda"]], ids=["alone", "beside a build"]
)
def test_ctrl_c_ends_a_stalled_upload(hub_site, hub, monkeypatch, variants):
    monkeypatch.setenv("FAKE_SIZE", "3000000")
    hanging = stall_second_half(hub, "upload")
    command = Command("publish", hub_site.write_recipe(1, variants), "--to", "hf://acme")
    assert hanging.wait(60)
    command.interrupt()

    assert command.wait(20) == 130
    assert "Run the command again" in command.output
    hub.fault = None
    assert hub_site.refs.tags == {}
    assert hub_site.publish().release == 1


@posix_only
def test_ctrl_c_ends_a_stalled_pull_and_the_next_resumes(hub_site, hub, monkeypatch):
    monkeypatch.setenv("FAKE_SIZE", "3000000")
    hub_site.publish()
    stall_second_half(hub, "download")
    command = Command("pull", "acme/demo:fp32-cpu", "-o", "out")
    while (
        command.process.is_alive()
        and sum(path.stat().st_size >= 2**20 for path in Path(".out.partial").rglob("*.pb")) < 3
    ):
        threading.Event().wait(0.02)
    command.interrupt()

    assert command.wait(20) == 130
    assert not Path("out").exists()
    hub.fault = None
    hub.log.clear()
    assert hub_site.revision_in(hub_site.pull(), [1]) == 1
    assert sum(1000 < one.sent <= 3_000_000 - 2**20 for one in hub.requests("download")) == 3
    assert_no_orphans(hub_site)


@posix_only
def test_ctrl_c_while_waiting_for_a_folder_registry(folder_site):
    from filelock import FileLock

    folder_site.publish(1)
    with FileLock(Path(folder_site.to, "demo", "lock")):
        command = Command("publish", folder_site.write_recipe(2), "--to", folder_site.to)
        while command.process.is_alive() and not list(
            Path("cache").glob(f"components/*-{command.process.pid}")
        ):
            threading.Event().wait(0.02)
        command.interrupt()
        assert command.wait(20) == 130
    assert folder_site.served() == 1


def test_space_is_checked_before_anything_is_written(site, monkeypatch):
    site.publish(1), site.pull(), site.publish(2)
    before, usage = site.stored(), shutil.disk_usage(".")._replace(free=SIZE - 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(PublisherError, match="Not enough disk space"):
        site.pull()
    assert site.revision_in("out") == 1
    assert_no_orphans(site)
    if not site.hub:
        with pytest.raises(PublishError, match="Not enough disk space"):
            site.publish(3)
        assert site.stored() == before


@posix_only
def test_a_disk_that_fills_up_midway_loses_nothing(site, tmp_path):
    site.publish(1), site.pull(), site.publish(2)
    commands = [("pull", "demo:fp32-cpu", "--from", site.to, "-o", "out")]
    commands += [("copy", "demo:fp32-cpu", "--from", site.to, "--to", "mirror")]
    commands += [("publish", site.write_recipe(3), "--to", site.to)]
    for arguments in commands:
        assert Command(*arguments, file_limit=SIZE // 2).wait() == 1
    assert (site.revision_in("out"), site.served()) == (1, 2)

    for arguments in commands:
        site.run(*arguments)
    assert (site.revision_in("out"), site.served()) == (2, 3)
    assert_no_orphans(site)


def test_a_cached_file_that_is_damaged_after_the_build_is_not_published(site, monkeypatch):
    from publisher.builder import building
    from tests import fake_builder

    def damaging(*arguments, **options):
        for tag, bundle in fake_builder.build_bundles(*arguments, **options):
            bundle.contents["unet/weights.pb"].write_bytes(bytes(SIZE))
            yield tag, bundle

    site.publish(1)
    with monkeypatch.context() as patch:
        patch.setattr(building, "build_bundles", damaging)
        with pytest.raises(PublishError):
            site.publish(2)
    assert site.served() == 1
    assert site.publish(2).release == 2


def test_a_damaged_blob_is_refused_and_a_rebuild_repairs_it(folder_site):
    folder_site.publish()
    folder_site.blob(folder_site.repository.head("fp32-cpu").files["unet/weights.pb"].sha256).write_bytes(
        bytes(SIZE)
    )
    with pytest.raises(VerificationError, match=r"changed: unet/weights.pb"):
        folder_site.pull()
    folder_site.publish(rebuild=True)
    assert folder_site.served() == 1


def race(site, recipes, *options):
    commands = [Command("publish", recipe, "--to", site.to, *options) for recipe in recipes]
    while any(command.process.is_alive() for command in commands):
        for head in site.repository.variants()[:1]:
            site.served(f":{head.tag}")
        threading.Event().wait(0.1)
    assert [command.wait() for command in commands] == [0] * len(commands), [one.output for one in commands]
    assert_no_orphans(site)


def test_eight_publishers_on_one_repository(site):
    race(site, [site.write_recipe(n, [f"variant-{n}"], f"{n}.yaml") for n in range(1, 9)])
    assert [site.served(f":variant-{n}.r1") for n in range(1, 9)] == list(range(1, 9))
    overview = site.repository.read(site.refs.branches["main"], "README.md").decode()
    assert all(f"variant-{n}" in overview for n in range(1, 9))


def test_eight_publishers_of_one_build(site):
    race(site, [site.write_recipe()] * 8)
    assert site.refs.tags.keys() == {"fp32-cpu.r1"}


def test_eight_publishers_of_one_variant_with_different_files(site):
    race(site, [site.write_recipe(n, file=f"{n}.yaml") for n in range(1, 9)])
    assert len(site.refs.tags) == 8
    assert sorted(site.served(f":fp32-cpu.r{n}") for n in range(1, 9)) == list(range(1, 9))
    assert site.served() == site.served(":fp32-cpu.r8")


def test_eight_pulls_into_one_folder(site):
    site.publish(1), site.publish(2)
    commands = [
        Command("pull", f"demo:fp32-cpu.r{n % 2 + 1}", "--from", site.to, "-o", "out") for n in range(8)
    ]
    assert [command.wait() for command in commands] == [0] * 8, [command.output for command in commands]
    assert site.revision_in("out") in (1, 2)
    assert_no_orphans(site)


SEEDS = range(int(os.environ.get("PUBLISHER_TEST_SEEDS", 12)))


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.slow] * bool(seed)) for seed in SEEDS]
)
def test_random_faults_lose_and_corrupt_nothing(site, seed):
    """Each run is six commands under faults; what a reader may see is tracked beside them."""
    chance = random.Random(seed)
    site.publish(1)
    released, current = {1: 1}, 1
    for revision in range(2, 8):
        number = chance.choice(list(released))
        arguments, wanted = chance.choice(
            [(("publish", site.write_recipe(revision), "--to", site.to), revision)] * 3
            + [(("rollback", f"demo:fp32-cpu.r{number}", "--from", site.to), released[number])]
            + [(("pull", "demo:fp32-cpu", "--from", site.to, "-o", "out"), current)] * 2
            + [(("clean", "releases", "--from", site.to, "--keep", 2, "--yes"), current)]
        )
        run_under_faults(site, chance, arguments)
        assert site.served() in (current, wanted)
        assert not Path("out").exists() or site.revision_in("out") in range(1, 8)
        if arguments[0] != "publish" or chance.random() < 0.7:
            site.run(*arguments)
            assert site.served() == wanted
        current = site.served()

        ledger = site.repository.head("fp32-cpu").ledger
        assert [one.number for one in ledger.releases] == list(range(1, len(ledger.releases) + 1))
        assert released.setdefault(ledger.current, current) == current
        if arguments[0] == "clean":
            released = {n: released[n] for n in {*sorted(released)[-2:], ledger.current}}
        assert {n: site.served(f":fp32-cpu.r{n}") for n in released} == released
    site.publish(9), site.pull()
    assert_no_orphans(site)


def run_under_faults(site, chance, arguments):
    started, dice = threading.Event(), random.Random(chance.random())

    def fault(request):
        if dice.random() > 0.12:
            return None
        faults = ["lost", "cut", 429, 500, 503, "kill"]
        chosen = dice.choice(
            faults + {"commit": [412], "download": ["flip"], "resolve": ["flip"]}.get(request.route, [])
        )
        if chosen != "kill":
            return chosen
        started.wait()
        command.kill()
        return dice.choice(["lost", "cut"])

    if site.hub:
        site.hub.fault = fault
    limit = SIZE // 2 if os.name == "posix" and chance.random() < 0.1 else None
    command = Command(*arguments, die_at=(chance.randint(1, 40), Path.cwd()), file_limit=limit)
    started.set()
    command.wait()
    if site.hub:
        with site.hub.lock:
            site.hub.fault = None
