"""Checks a document against a pydantic model, and words every problem for the person who wrote it."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, ModelWrapValidatorHandler, ValidationError, model_validator
from pydantic_core import ErrorDetails

from publisher.recipe.document import Document, KeyPath, Problem, failure
from publisher.recipe.names import choices_hint

PlacedProblem = tuple[KeyPath, str]

_WORDING = {
    "missing": "is required.",
    "string_type": "must be text. Quote it if it has ': ' or brackets.",
    "dict_type": "must be a mapping of `key: value` lines.",
    "list_type": "must be a list.",
    "too_short": "must not be empty.",
    "int_type": "must be a whole number.",
    "int_parsing": "must be a whole number.",
    "float_type": "must be a number, such as 0.8.",
    "float_parsing": "must be a number with a decimal point, such as 0.8.",
    "bool_type": "must be true or false.",
    "bool_parsing": "must be true or false.",
}


class PlacedProblemsError(ValueError):
    """Several problems at once, each placed relative to the value that was being checked."""

    def __init__(self, findings: list[PlacedProblem]) -> None:
        self.findings = findings


class WrittenMapping(BaseModel):
    """A mapping as a person writes it. An empty value counts as absent, and an unknown key is a problem."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, defer_build=True)

    def conflicts(self) -> Iterable[PlacedProblem]:
        """Problems between fields that are each valid."""
        return ()

    @model_validator(mode="wrap")
    @classmethod
    def _check(cls, data: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        data = {} if data is None else data
        fields = cls.model_fields
        if not isinstance(data, dict):
            raise ValueError(f"must be a mapping of `key: value` lines, with keys from: {', '.join(fields)}.")
        findings: list[PlacedProblem] = [
            ((key,), f"unknown field. {choices_hint(key, fields)}") for key in data if key not in fields
        ]
        try:
            model = handler(
                {key: value for key, value in data.items() if key in fields and value is not None}
            )
        except ValidationError as error:
            raise PlacedProblemsError(findings + _findings(error)) from None
        # A misspelt field is the cause of whatever conflict its absence would seem to make.
        if findings := findings or list(model.conflicts()):
            raise PlacedProblemsError(findings)
        return model


def _findings(error: ValidationError) -> list[PlacedProblem]:
    return [finding for details in error.errors(include_url=False) for finding in _reword(details)]


def _reword(details: ErrorDetails) -> list[PlacedProblem]:
    place = tuple(part for part in details["loc"] if part != "[key]")
    cause = details.get("ctx", {}).get("error")
    if isinstance(cause, PlacedProblemsError):
        return [((*place, *inner), text) for inner, text in cause.findings]
    if cause:
        return [(place, str(cause))]
    return [(place, _WORDING.get(details["type"], details["msg"].replace("Input should", "must") + "."))]


def _locate(document: Document, place: KeyPath, text: str) -> Problem:
    # A lone value may stand for a list of one, whose index is then not in the file.
    written: KeyPath = ()
    for part in place:
        if isinstance(part, str) or (*written, part) in document.lines:
            written += (part,)
    name = "".join(f"[{part}]" if isinstance(part, int) else f".{part[:100]}" for part in written)
    return Problem(document.line_of(written), f"{name.removeprefix('.') or 'the file'}: {text}")


def refuse(document: Document, findings: Iterable[PlacedProblem]) -> None:
    """Raise one error for these findings and the document's own problems, if there are any."""
    if problems := document.problems + [_locate(document, *finding) for finding in findings]:
        raise failure(document.path, problems)


Validated = TypeVar("Validated", bound=WrittenMapping)


def validate(model: type[Validated], document: Document) -> Validated:
    """Validators find the document's folder, where relative paths start, as their context."""
    folder: Path = document.path.absolute().parent
    findings: list[PlacedProblem] = []
    try:
        result = model.model_validate(document.data, context=folder)
    except ValidationError as error:
        findings = _findings(error)
    refuse(document, findings)
    return result
