"""The contract that every kind of registry keeps."""

import pytest

from publisher.artifact.checksums import entry_of
from publisher.registry.branch import uploads_of
from publisher.registry.interface import MAIN, ConflictError, MissingFileError, Stored, Upload
from publisher.registry.reference import open_registry

FILES = {"config.json": b"{}", "unet/weights.pb": bytes(range(256)) * 5000, "empty": b""}


class Branch:
    def __init__(self, site):
        self.registry, self.model = open_registry(site.to), site.model
        self.registry.prepare(self.model, public=False)
        self.registry.create_branch(self.model, "work")

    @property
    def head(self):
        return self.registry.refs(self.model).branches["work"]

    def commit(self, changes, parent=None):
        self.registry.commit(self.model, "work", parent or self.head, changes, "Change")
        return self.head

    def files(self, commit):
        tree = self.registry.tree(self.model, commit)
        files = {path: b"".join(self.registry.stream(self.model, commit, path)) for path in tree}
        assert tree == {path: len(data) for path, data in files.items()}
        files.pop(".gitattributes", None)
        return files


@pytest.fixture
def branch(any_site):
    return Branch(any_site)


def test_an_absent_repository_has_no_refs(any_site):
    assert open_registry(any_site.to).refs(any_site.model) is None


def test_a_commit_adds_and_deletes_at_once_and_leaves_the_past_alone(branch, tmp_path):
    first = branch.commit(uploads_of(FILES))
    (tmp_path / "file").write_bytes(b"new" * 500_000)
    upload = Upload(tmp_path / "file", entry_of(b"new" * 500_000))
    second = branch.commit({"config.json": None, "unet/weights.pb": upload})

    assert branch.files(first) == FILES
    assert branch.files(second) == {"unet/weights.pb": b"new" * 500_000, "empty": b""}
    assert branch.model in branch.registry.models()


def test_a_stale_parent_is_a_conflict(branch):
    stale = branch.commit(uploads_of(FILES))
    head = branch.commit({"config.json": None})
    for changes in (uploads_of({"other": b"x"}), {"config.json": None}):
        with pytest.raises(ConflictError):
            branch.commit(changes, parent=stale)
    assert branch.head == head


def test_no_commit_is_empty(branch):
    assert branch.commit(uploads_of(FILES)) == branch.commit(uploads_of(FILES))


def test_files_come_back_from_an_earlier_commit(branch):
    first = branch.commit(uploads_of(FILES))
    branch.commit(dict.fromkeys(FILES))
    assert branch.files(branch.commit(dict.fromkeys(FILES, Stored(first)))) == FILES


def test_a_stream_starts_at_any_offset(branch):
    head, weights = branch.commit(uploads_of(FILES)), FILES["unet/weights.pb"]
    for offset in (1, 2**20 + 7, len(weights)):
        assert (
            b"".join(branch.registry.stream(branch.model, head, "unet/weights.pb", offset))
            == weights[offset:]
        )
    with pytest.raises(MissingFileError):
        list(branch.registry.stream(branch.model, head, "absent"))


def test_a_tag_never_moves(branch):
    registry, first = branch.registry, branch.commit(uploads_of(FILES))
    registry.create_tag(branch.model, "work.r1", first)
    registry.create_tag(branch.model, "work.r1", branch.commit({"empty": None}))
    assert registry.refs(branch.model).tags == {"work.r1": first}
    for _ in range(2):
        registry.delete_tag(branch.model, "work.r1")
    assert registry.refs(branch.model).tags == {}


def test_a_new_branch_is_empty_and_an_existing_one_is_kept(branch):
    registry, head = branch.registry, branch.commit(uploads_of(FILES))
    main = registry.refs(branch.model).branches[MAIN]
    registry.commit(branch.model, MAIN, main, uploads_of({"README.md": b"Overview"}), "Describe")
    for name in ("work", "other"):
        registry.create_branch(branch.model, name)

    assert branch.head == head
    assert branch.files(registry.refs(branch.model).branches["other"]) == {}
