"""The web UIs' syntax for emphasis in a prompt: `(word)`, `[word]`, `(word:1.2)` and `BREAK`."""

import re

from publisher.errors import PublisherError

BRACKET_FACTOR = 1.1
MAX_WEIGHT = 100

# A piece of a prompt and its weight. None stands for BREAK, which starts a new chunk.
Piece = tuple[str | None, float]

_SYMBOL = re.compile(
    r"\\(?P<escaped>[\\()\[\]])|:\s*(?P<weight>[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+))\s*\)|(?P<bracket>[()\[\]])|\bBREAK\b"
)
_UNSUPPORTED = {
    re.compile(
        r"<(lora|lyco|hypernet):[^<>]*>"
    ): "loads a network at run time. Merge it with `loras` in the recipe",
    re.compile(
        r"(?<!\\)\[[^\[\]]*(:\s*[0-9.]+\s*|\|[^\[\]|]*)\]"
    ): "changes the prompt between steps, which is not supported",
}


def parse_emphasis(prompt: str) -> list[Piece]:
    """As in the web UIs, a bracket that is never closed reaches to the end, and one never opened is text."""
    for pattern, problem in _UNSUPPORTED.items():
        if match := pattern.search(prompt):
            raise PublisherError(f"The prompt's {match[0][:100]} {problem}.")
    texts: list[str | None] = []
    weights: list[float] = []
    opened: dict[str, list[int]] = {"(": [], "[": []}

    def add(text: str | None) -> None:
        texts.append(text)
        weights.append(1.0)

    def close(bracket: str, factor: float) -> None:
        start = opened[bracket].pop()
        weights[start:] = [weight * factor for weight in weights[start:]]

    end = 0
    for match in _SYMBOL.finditer(prompt):
        add(prompt[end : match.start()])
        end, bracket = match.end(), match["bracket"]
        if bracket in opened:
            opened[bracket].append(len(texts))
        elif (match["weight"] or bracket == ")") and opened["("]:
            close("(", float(match["weight"] or BRACKET_FACTOR))
        elif bracket == "]" and opened["["]:
            close("[", 1 / BRACKET_FACTOR)
        else:
            add(None if match[0] == "BREAK" else match["escaped"] or match[0])
    add(prompt[end:])
    for bracket, factor in (("(", BRACKET_FACTOR), ("[", 1 / BRACKET_FACTOR)):
        while opened[bracket]:
            close(bracket, factor)
    if not all(abs(weight) <= MAX_WEIGHT for weight in weights):
        raise PublisherError(f"A weight in the prompt is past the limit of {MAX_WEIGHT}.")
    return _joined([(text, weight) for text, weight in zip(texts, weights, strict=True) if text != ""])


def _joined(pieces: list[Piece]) -> list[Piece]:
    """Neighbours of one weight as one text, so that an escape does not change how a word is tokenized."""
    joined: list[Piece] = []
    for text, weight in pieces:
        last, last_weight = joined[-1] if joined else (None, 1.0)
        if text is not None and last is not None and weight == last_weight:
            joined[-1] = (last + text, weight)
        else:
            joined.append((text, weight))
    return joined
