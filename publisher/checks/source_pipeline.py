"""The source as diffusers runs it, which is what an artifact's pictures are held against."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from publisher.arrays import Arrays
from publisher.artifact.disk import written_out
from publisher.artifact.manifest import Manifest
from publisher.checkpoint import SCHEDULER_FILE, Checkpoint
from publisher.families.components import TOKENIZER_OF
from publisher.families.family import Task
from publisher.networks.kinds import settings_of
from publisher.networks.probes import Probe
from publisher.runtime.drawing import Request
from publisher.runtime.pipeline_parts import matches_flow
from publisher.runtime.pipelines import (
    construct,
    diffusers_class,
    with_controlnets,
    with_own_settings,
)
from publisher.runtime.prompts import chunks_of
from publisher.runtime.scheduling import make_scheduler, starts_twice
from publisher.runtime.tokenizers import load_tokenizer


def source_tokenizer(checkpoint: Checkpoint, encoder: str) -> Any:
    """From the source's own files, with the recipe's tokens added as diffusers adds them."""
    network, name = checkpoint.networks[encoder], TOKENIZER_OF[encoder]
    positions = settings_of(network.class_name, network.config).prompt_length
    with written_out(
        {path: data for path, data in checkpoint.originals.items() if path.startswith(f"{name}/")}
    ) as folder:
        tokenizer = load_tokenizer(folder / name, positions)
    tokenizer.add_tokens(checkpoint.added_tokens.get(name, []))
    return tokenizer


def source_tokens(checkpoint: Checkpoint, encoder: str, probe: Probe) -> Arrays:
    """`input_ids` and `attention_mask` of the probe's prompts."""
    tokenizer = source_tokenizer(checkpoint, encoder)
    prompts = [probe.prompts[at % len(probe.prompts)] for at in range(probe.batch)]
    if tokenizer.chat_template:
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        prompts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
    tokens = tokenizer(
        prompts, padding="max_length", max_length=probe.tokens, truncation=True, return_attention_mask=True
    )
    return {name: np.array(tokens[name], np.int64) for name in ("input_ids", "attention_mask")}


def _diffusers_can_read(pipeline: Any, tokenizer: Any, text: str) -> bool:
    """It cuts a prompt at one chunk, and misses the further vectors of a token typed in another case."""
    theirs = tokenizer(
        pipeline.maybe_convert_prompt(text, tokenizer), add_special_tokens=False, verbose=False
    )
    (first, *more), typed = (
        chunks_of(tokenizer, text),
        tokenizer(text, add_special_tokens=False, verbose=False),
    )
    has_further_vectors = len(first) != len(typed.input_ids)
    return not more and (not has_further_vectors or len(first) == len(theirs.input_ids))


def source_pipeline(
    checkpoint: Checkpoint,
    manifest: Manifest,
    networks: Mapping[str, Any],
    task: Task,
    request: Request,
) -> Any:
    """It has no safety checker, which would only hide the picture.

    Its class is diffusers' own, unless only ours can read the request's prompts or take its steps.
    """
    scheduler = checkpoint.originals.get(SCHEDULER_FILE) or checkpoint.files[SCHEDULER_FILE]
    networks = {name: each for name, each in networks.items() if name not in manifest.left_out}
    tokenizers = {
        name: source_tokenizer(checkpoint, encoder)
        for encoder, name in TOKENIZER_OF.items()
        if encoder in networks
    }
    parts = {**networks, **tokenizers, "scheduler": make_scheduler(json.loads(scheduler))}
    index, pipeline_class = checkpoint.index or {}, diffusers_class(manifest, task)
    pipeline = construct(pipeline_class, index, parts)
    if matches_flow(pipeline):
        return pipeline
    if request.controls:
        # As with diffusers' `from_pipe`, it gets the scheduler that the plain pipeline has repaired.
        pipeline_class = diffusers_class(manifest, task, controlled=True)
        parts = with_controlnets(parts, [control.name for control in request.controls])
        pipeline = construct(pipeline_class, index, parts)
    if not starts_twice(pipeline.scheduler, request.steps or 1) and all(
        _diffusers_can_read(pipeline, tokenizer, text)
        for tokenizer in tokenizers.values()
        for text in (request.prompt, request.negative_prompt or "")
    ):
        return pipeline
    return construct(with_own_settings(pipeline_class), index, parts)
