"""Small results in the cache: a damaged one is never served, and those of version 0.1.0 are cleaned."""

import hashlib
import json

import pytest
from pydantic import BaseModel

from publisher import events, memos
from publisher.cache import cache_area, key_of
from publisher.cache_entries import entries_in
from publisher.sources.locations.hashes import hash_of
from publisher.sources.locations.hub_commit import HubCommit

pytestmark = pytest.mark.usefixtures("empty_cache")


class Count(BaseModel):
    count: int


class Word(BaseModel):
    word: str


def test_a_result_of_another_kind_counts_as_absent():
    memos.remember("templates", "key", Count(count=3))
    assert memos.recall("templates", "key", Count) == Count(count=3)
    assert memos.recall("templates", "key", Word) is None


def test_a_large_file_is_hashed_once_and_again_if_its_memo_is_damaged(tmp_path):
    file = tmp_path / "weights"
    file.write_bytes(bytes(5 * 2**20))
    expected, seen = hashlib.sha256(file.read_bytes()).hexdigest(), []

    def readings():
        with events.listening(seen.append):
            assert hash_of(file, "sha256") == expected
        return sum(isinstance(event, events.Started) for event in seen)

    assert (readings(), readings()) == (1, 1)
    (entry,) = entries_in("hashes")
    entry.path.write_text(entry.path.read_text().replace(expected, "0" * 64))
    assert (readings(), readings()) == (2, 2)


def test_a_commit_is_listed_once_and_again_if_its_memo_is_damaged(hub):
    commit = hub.seed("acme/model", {"config.json": b"{}"})
    HubCommit("acme/model", commit), HubCommit("acme/model", commit)
    assert len(hub.requests("tree")) == 1
    (entry,) = entries_in("listings")
    entry.path.write_text(entry.path.read_text().replace("config", "confog"))
    assert HubCommit("acme/model", commit).size("config.json") == 2
    assert len(hub.requests("tree")) == 2


@pytest.mark.parametrize(
    ("area", "ending", "content"),
    [
        ("hashes", "", f"{'a' * 64} {key_of('seal')}"),
        ("hashes", "", f"{'a' * 32} {key_of('seal')}"),
        ("listings", "", json.dumps([key_of("seal"), {"config.json": [2, None]}])),
        ("listings", ".partial", ""),
        ("pulls", ".json.partial", '{"folder":"/out"'),
    ],
)
def test_an_entry_of_the_first_version_or_of_a_killed_writer_is_known_as_ours(area, ending, content):
    file = cache_area(area) / f"{key_of('name')}{ending}"
    file.write_text(content)
    assert [entry.path for entry in entries_in(area)] == [file]
