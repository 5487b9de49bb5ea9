"""Turns prompts of any length into the text states that a UNet takes.

CLIP reads 77 tokens at a time. A longer prompt is cut into chunks, each with its own start and end token, and
the UNet attends to all of them.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import count, takewhile
from typing import Any

import torch

from publisher.errors import PublisherError
from publisher.families.components import TOKENIZER_OF
from publisher.runtime.emphasis import parse_emphasis
from publisher.runtime.pipeline_parts import denoiser_of, parts_with_role

MAX_CHUNKS = 64
MAX_CHARACTERS = 20_000

# Token ids with their weights, without the start and end tokens.
Chunk = list[tuple[int, float]]


def _token_ids(tokenizer: Any, text: str) -> list[int]:
    """A textual inversion's word stands for all its vectors, which are the tokens `word_1`, `word_2`, ..."""
    added = tokenizer.added_tokens_encoder
    words = {number: word for word, number in added.items()}
    typed = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    ids = []
    for number, following in zip(typed, [*typed[1:], None], strict=False):
        names = (f"{words[number]}_{row}" for row in count(1)) if number in words else iter(())
        further = [added[name] for name in takewhile(added.__contains__, names)]
        ids += [number] if [following] == further[:1] else [number, *further]
    return ids


def with_further_vectors(tokenizer: Any, text: str) -> str:
    """The text with the further vectors of each textual inversion spelled out."""
    ids = _token_ids(tokenizer, text)
    is_same = ids == tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    return text if is_same else str(tokenizer.decode(ids))


def chunks_of(tokenizer: Any, prompt: str, *, weighted: bool = False) -> list[Chunk]:
    if len(prompt) > MAX_CHARACTERS:
        raise PublisherError(f"The prompt is past the limit of {MAX_CHARACTERS:,} characters.")
    room = tokenizer.model_max_length - 2
    parts: list[Chunk] = [[]]
    for text, weight in parse_emphasis(prompt) if weighted else [(prompt, 1.0)]:
        if text is None:
            parts.append([])
        else:
            parts[-1] += [(number, weight) for number in _token_ids(tokenizer, text)]
    chunks = [part[start : start + room] for part in parts for start in range(0, len(part) or 1, room)]
    if len(chunks) > MAX_CHUNKS:
        raise PublisherError(f"The prompt is past the limit of {MAX_CHUNKS} chunks of {room} tokens.")
    return chunks


def _encode(
    tokenizer: Any, encoder: Any, prompts: Sequence[list[Chunk]], length: int, layer: int | None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The states of `length` chunks of each prompt, and the pooled embedding of its first.

    `layer` is an index of the hidden states, or None for the last one after its norm.
    """
    chunks = [chunk for prompt in prompts for chunk in [*prompt, *[[]] * (length - len(prompt))]]
    is_weighted = any(weight != 1 for chunk in chunks for _, weight in chunk)
    rows = [*chunks, []] if is_weighted else chunks
    ids = torch.full((len(rows), tokenizer.model_max_length), tokenizer.pad_token_id)
    weights = torch.ones(*ids.shape, 1)
    for row, chunk in enumerate(rows):
        numbers = [tokenizer.bos_token_id, *(number for number, _ in chunk), tokenizer.eos_token_id]
        ids[row, : len(numbers)] = torch.tensor(numbers)
        weights[row, 1 : 1 + len(chunk), 0] = torch.tensor([weight for _, weight in chunk])
    outputs = encoder(ids, output_hidden_states=layer is not None)
    states = outputs.last_hidden_state if layer is None else outputs.hidden_states[layer]
    if is_weighted:
        # A weight scales how far a token's state lies from the empty prompt's, as in ComfyUI and compel.
        states = torch.where(weights == 1, states, states[-1] + weights * (states - states[-1]))
    pooled = outputs.get("text_embeds")
    return (
        states[: len(chunks)].reshape(len(prompts), -1, states.shape[-1]),
        None if pooled is None else pooled[: len(chunks) : length],
    )


def _listed(prompt: str | Sequence[str], batch: int) -> list[str]:
    prompts = [prompt] * batch if isinstance(prompt, str) else list(prompt)
    if len(prompts) != batch:
        raise PublisherError(f"There are {batch} prompts, and {len(prompts)} negative or second ones.")
    return prompts


def embed_prompts(pipeline: Any, given: Mapping[str, Any], *, weighted: bool) -> dict[str, Any]:
    """The embeddings that stand for the texts among the arguments of a pipeline's `encode_prompt`."""
    # Such a pipeline takes the last hidden state but one, and a pooled embedding.
    is_pooled = "prompt_2" in given
    encoders = parts_with_role(pipeline, "text_encoder")
    tokenizers = [getattr(pipeline, TOKENIZER_OF[name]) for name in encoders]
    embeds = [given[name] for name in ("prompt_embeds", "negative_prompt_embeds") if given[name] is not None]
    prompt = given["prompt"]
    batch = len(given["prompt_embeds"]) if prompt is None else 1 if isinstance(prompt, str) else len(prompt)
    if given.get("clip_skip") is not None and not is_pooled:
        raise PublisherError("This text encoder gives its last layer only. Set `clip_skip` in the recipe.")

    sides = [""] if given["prompt_embeds"] is None else []
    is_zeroed = (
        is_pooled and given["negative_prompt"] is None and pipeline.config.force_zeros_for_empty_prompt
    )
    if given["do_classifier_free_guidance"] and given["negative_prompt_embeds"] is None and not is_zeroed:
        sides.append("negative_")
    chunked = {}
    for side in sides:
        first = given[f"{side}prompt"] or ""
        for at, text in zip(
            range(len(tokenizers)), (first, given.get(f"{side}prompt_2") or first), strict=False
        ):
            chunked[side, at] = [
                chunks_of(tokenizers[at], each, weighted=weighted) for each in _listed(text, batch)
            ]
    # Guidance runs both prompts in one batch, so the shorter is filled with empty chunks.
    positions = tokenizers[0].model_max_length
    lengths = [len(chunks) for prompts in chunked.values() for chunks in prompts]
    length = max([*lengths, *(math.ceil(each.shape[1] / positions) for each in embeds)])
    if (fixed := getattr(denoiser_of(pipeline), "prompt_length", None)) and length * positions > fixed:
        raise PublisherError(
            f"A prompt takes {length} chunks of {positions - 2} tokens, and this variant's fixed shapes "
            "take one. Shorten it, or use a variant without a fixed `batch`."
        )

    def encode(side: str, prompts: Sequence[Sequence[list[Chunk]]], count: int) -> tuple[torch.Tensor, Any]:
        layer = -2 - (0 if side else given["clip_skip"] or 0) if is_pooled else None
        encoded = [
            _encode(tokenizer, encoder, chunks, count, layer)
            for tokenizer, encoder, chunks in zip(tokenizers, encoders.values(), prompts, strict=True)
        ]
        return torch.cat([states for states, _ in encoded], dim=-1), encoded[-1][1]

    result: dict[str, Any] = {}
    for side in ("", "negative_"):
        name = f"{side}prompt_embeds"
        if side in sides:
            result[name], pooled = encode(side, [chunked[side, at] for at in range(len(tokenizers))], length)
            if is_pooled and given[f"{side}pooled_prompt_embeds"] is None:
                result[f"{side}pooled_prompt_embeds"] = pooled
        elif given[name] is not None and (lacking := length - math.ceil(given[name].shape[1] / positions)):
            filling, _ = encode(side, [[[]] * len(given[name])] * len(tokenizers), lacking)
            result[name] = torch.cat([given[name], filling.to(given[name])], dim=1)
    return result
