"""Encodes prompts for the transformer families, whose pipelines cut a prompt at a number of tokens."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import diffusers
import transformers

from publisher import events

# For each length that a prompt was cut to, the tokens of the longest such prompt.
_cuts: ContextVar[dict[int, int]] = ContextVar("cuts")


@functools.cache
def _noting_cuts(base: Any) -> Any:
    def __call__(self: Any, text: Any = None, *arguments: Any, **named: Any) -> Any:
        if (cuts := _cuts.get(None)) is not None and named.get("truncation"):
            rows = base.__call__(self, [text] if isinstance(text, str) else text).input_ids
            if (longest := max(map(len, rows))) > (limit := named["max_length"]):
                cuts[limit] = max(longest, cuts.get(limit, 0))
        return base.__call__(self, text, *arguments, **named)

    return type(base.__name__, (base,), {"__call__": __call__})


def note_cuts(tokenizer: Any) -> None:
    """Have the tokenizer say what it cuts. Only it sees the text that a pipeline makes of a prompt."""
    tokenizer.__class__ = _noting_cuts(tokenizer.__class__)


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Within this, diffusers and transformers log only errors."""
    levels = {each.logging: each.logging.get_verbosity() for each in (diffusers.utils, transformers)}
    try:
        for logging in levels:
            logging.set_verbosity_error()
        yield
    finally:
        for logging, level in levels.items():
            logging.set_verbosity(level)


def _is_plain_pair(given: Mapping[str, Any]) -> bool:
    """Whether Stable Diffusion 3's encoders are all to read one prompt and one negative prompt alike."""
    usual = ("prompt", "negative_prompt")
    others = [name for name in given if "prompt_" in name or name == "clip_skip"]
    return (
        "prompt_3" in given
        and given["do_classifier_free_guidance"]
        and all(isinstance(given[name] or "", str) for name in usual)
        and all(given[name] is None for name in others)
    )


def _encode_pair(encode: Callable[..., Any], given: Mapping[str, Any]) -> Any:
    """As one batch. One after the other, the two prompts would have each encoder loaded twice."""
    both = {"prompt": [given["prompt"], given["negative_prompt"] or ""], "do_classifier_free_guidance": False}
    states, _, pooled, _ = encode(**{**given, **both})
    return (*states.chunk(2), *pooled.chunk(2))


def encode_cut_prompts(encode: Callable[..., Any], given: Mapping[str, Any]) -> Any:
    """Call a pipeline's `encode_prompt`, with a notice for each length that a prompt is cut to."""
    # Z-Image's pipeline writes over the prompts in a list.
    given = {name: list(each) if isinstance(each, list) else each for name, each in given.items()}
    cuts: dict[int, int] = {}
    token = _cuts.set(cuts)
    try:
        with quiet_libraries():
            result = _encode_pair(encode, given) if _is_plain_pair(given) else encode(**given)
    finally:
        _cuts.reset(token)
    for limit, length in cuts.items():
        events.notice(f"A prompt is cut: a text encoder reads only the first {limit} of its {length} tokens.")
    return result
