"""The groups that move files between registries and machines."""

import sys
from collections.abc import Iterator

from benchmarks.bench import COPY_AND_HASH, FLOOR, Bench, in_file_cache
from benchmarks.measuring import Row, measure, median
from tests.hub import Hub

_SNAPSHOT = (
    "import sys; from huggingface_hub import snapshot_download; "
    "snapshot_download('acme/bench', revision='fp32-cpu', local_dir=sys.argv[1])"
)


class TransferGroups(Bench):
    def registry(self) -> Iterator[Row]:
        self._clear("ours", "cache")
        recipe = (self._recipe(self.sd15), "--variant", "fp32-cpu", "--check", "none")
        (self.work / "hub").mkdir()
        with Hub(self.work / "hub", 0) as hub:
            self._ours("publish", *recipe, "--to", "hf://acme", **hub.environment)
            pulls, snapshots, folder = [], [], self.work / "ours"
            for _ in range(3):
                self._clear("ours")
                pulls.append(self._ours("pull", "acme/bench:fp32-cpu", "-o", folder, **hub.environment))
                self._clear("ours")
                download = measure(sys.executable, "-c", _SNAPSHOT, folder, **hub.environment)
                snapshots.append(
                    download.then(measure("sh", "-c", 'cd "$0" && sha256sum -c SHA256SUMS', folder))
                )
        self._clear("hub", "ours")
        yield Row(
            "verified pull over loopback",
            median(pulls),
            median(snapshots),
            "`snapshot_download`, then `sha256sum -c`",
            "2x",
        )
        folder = self.work / "registry"
        self._ours("publish", *recipe, "--to", folder)
        for command in (("--help",), ("list", "--from", folder), ("plan", *recipe, "--to", folder)):
            yield Row(f"`{command[0]}`", median([self._ours(*command) for _ in range(5)]), goal="0.4 s")
        self._clear("registry")

    def transfers(self) -> Iterator[Row]:
        """A slow link has 50 ms of delay, and carries 25 MB/s on each connection."""
        self._clear("ours", "cache")
        recipe = (self._recipe(self.sd15), "--variant", "fp32-cpu", "--check", "none")
        folder, mirror, copies, floors = self.work / "registry", self.work / "ours", [], []
        self._ours("publish", *recipe, "--to", folder, "--free-disk")
        for _ in range(3):
            floors.append(measure("sh", "-c", COPY_AND_HASH, in_file_cache(folder), mirror))
            self._clear("ours")
            copies.append(self._ours("copy", "bench:fp32-cpu", "--from", folder, "--to", mirror))
            self._clear("ours")
        yield Row("`copy` between folders", median(copies), median(floors), FLOOR, "0.67x")
        with Hub(self.work / "hub", 0) as hub:
            self._ours("copy", "bench:fp32-cpu", "--from", folder, "--to", "hf://acme", **hub.environment)
            hub.delay, hub.download_rate = 0.05, 25e6
            pull = self._ours("pull", "acme/bench:fp32-cpu", "-o", mirror, **hub.environment)
            self._clear("ours")
            peer = measure(sys.executable, "-c", _SNAPSHOT, mirror, **hub.environment)
        yield Row("verified pull over a slow link", pull, peer, "`snapshot_download`, unverified", "2x")
        self._clear("hub", "ours", "registry")
