"""The parts of a URL that may be shown."""

import re
from pathlib import PurePosixPath
from urllib.parse import quote, unquote, urlsplit


def public_url(url: str) -> str:
    """The host and the file's name. Any other part may be a credential."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}/.../{quote(file_name_of(url))}"


def file_name_of(url: str) -> str:
    """A last part with no file's ending is no name, and may be the secret of a shared link."""
    last = PurePosixPath(unquote(urlsplit(url).path)).name.partition(";")[0].lstrip(".")
    return (
        last if re.fullmatch(r"[^?=]+\.(safetensors|sft|ckpt|pth?|bin|gguf|zip)", last, re.I) else "download"
    )
