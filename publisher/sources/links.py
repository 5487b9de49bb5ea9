"""The parts of a URL that may be shown."""

from pathlib import PurePosixPath
from urllib.parse import unquote, urlsplit


def public_url(url: str) -> str:
    """Without user, password, parameters, query and fragment, any of which may be a credential."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.partition(';')[0]}"


def file_name_of(url: str) -> str:
    return PurePosixPath(unquote(urlsplit(public_url(url)).path)).name.lstrip(".") or "download"
