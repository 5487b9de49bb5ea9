"""What a registry's storage must do: commits, branches and tags. Releases are built on these alone."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from publisher import events
from publisher.artifact.documents import MAX_DOCUMENT_SIZE
from publisher.artifact.manifest import FileEntry
from publisher.errors import RegistryError, VerificationError

MAIN = "main"

T = TypeVar("T")
U = TypeVar("U")


class ConflictError(RegistryError):
    """The branch is no longer at the commit that a change was made for."""


class MissingFileError(RegistryError):
    """A commit has no such file."""


class LostFileError(RegistryError):
    """A commit names a file that the registry no longer has."""


class LimitError(RegistryError):
    """The account has reached a limit of the Hub's, which further requests would meet too."""


def changed_since_build(path: str) -> VerificationError:
    return VerificationError(f"{path} is not the file that was built. Run the command again to rebuild it.")


class GatedError(RegistryError):
    """This user may see the repository and not its files."""


@dataclass(frozen=True)
class Refs:
    """Names and their commits, all from one moment."""

    branches: dict[str, str]
    tags: dict[str, str]


@dataclass(frozen=True)
class Upload:
    """Content, with the hashes that are known already.

    With an `origin`, which names it in messages, the content is another registry's and is not yet verified.
    Only a folder takes that.
    """

    content: Path | bytes
    entry: FileEntry
    origin: str | None = None


@dataclass(frozen=True)
class Stored:
    """The file that an earlier commit has at the same path."""

    commit: str


# None deletes the file.
Changes = Mapping[str, Upload | Stored | None]


def upload_step(model: str, branch: str, size: int) -> AbstractContextManager[Callable[[int], None]]:
    """Progress, unless the upload is too small to be worth a line."""
    return events.step(f"Uploading {model}:{branch}", size) if size > 2**20 else nullcontext(lambda _: None)


class Registry(ABC):
    """One repository per model. `location` is an absolute folder or hf://NAMESPACE."""

    location: str

    def repo_id(self, model: str) -> str | None:
        """The model's name on the Hub, if this is the Hub."""
        return None

    @property
    def offline(self) -> bool:
        """Whether the user has ruled out contact with it."""
        return False

    def is_public(self, model: str) -> bool:
        """Whether the repository exists and anyone may see it. True where that cannot be ruled out."""
        return False

    def each(self, read: Callable[[T], U], items: Iterable[T]) -> list[U]:
        """`map`, for reads that may overlap."""
        return [read(item) for item in items]

    @abstractmethod
    def models(self) -> list[str]: ...

    @abstractmethod
    def refs(self, model: str) -> Refs | None:
        """None if there is no such repository, or none that this user may see."""

    @abstractmethod
    def tree(self, model: str, commit: str) -> dict[str, int]:
        """Each file's size."""

    def local_file(self, model: str, commit: str, path: str) -> Path | None:
        """Where the file lies, unverified, if that is on this machine."""
        return None

    def large_files(self, model: str, commit: str) -> set[str]:
        """Those that another commit can list with no transfer."""
        return {path for path, size in self.tree(model, commit).items() if size > MAX_DOCUMENT_SIZE}

    @abstractmethod
    def content_ids(self, model: str, commit: str) -> dict[str, str]:
        """For each file, a name that only files with the same content have."""

    @abstractmethod
    def stream(self, model: str, commit: str, path: str, offset: int = 0) -> Generator[bytes, None, None]:
        """A file's bytes, unverified. A chunk may be empty."""

    @abstractmethod
    def prepare(self, model: str, public: bool) -> None:
        """Prove that this user can write to the repository. `public` matters only to a new one."""

    @abstractmethod
    def first_commit(self, model: str) -> str:
        """Where `create_branch` starts."""

    @abstractmethod
    def create_branch(self, model: str, branch: str) -> None:
        """Leaves an existing branch as it is."""

    @abstractmethod
    def commit(self, model: str, branch: str, parent: str, changes: Changes, message: str) -> None:
        """All the changes or none; content that the repository has is not sent, and no commit is empty.

        Raises ConflictError if the branch has moved on from `parent`, perhaps through this very call.
        """

    @abstractmethod
    def create_tag(self, model: str, tag: str, commit: str) -> None:
        """Leaves an existing tag as it is."""

    @abstractmethod
    def delete_tag(self, model: str, tag: str) -> None:
        """The tag may be gone already."""

    @abstractmethod
    def stored_size(self, model: str) -> int | None:
        """The bytes that the repository takes, old releases included. None if the registry does not say."""

    def make_room(self, model: str, doomed_tags: Collection[str]) -> None:  # noqa: B027
        """On a full disk, free enough of what only these tags need for their removal to be recorded."""

    def garbage_size(self, model: str, without_tags: Collection[str]) -> int:
        """The bytes that `collect_garbage` would free, were these tags gone."""
        return 0

    def collect_garbage(self, model: str) -> None:  # noqa: B027
        """Delete what no branch or tag needs, where that can be done without rewriting history."""
