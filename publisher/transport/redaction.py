"""Removes credentials from text that is shown or logged."""

import logging
import re

_SECRETS = re.compile(r"(?<=Bearer )\S+|\bhf_[A-Za-z0-9]{8,}\S*|(?<=\?)\S+=\S*|(?<=://)[^/\s]+(?=@)")


def redacted(text: str) -> str:
    """Replace tokens, and the passwords and queries of URLs, with asterisks."""
    return _SECRETS.sub("***", text)


def redact_log_record(record: logging.LogRecord) -> bool:
    """Redact a record in place. It is a logging filter that lets every record pass."""
    record.msg, record.args = redacted(record.getMessage()), None
    return True
