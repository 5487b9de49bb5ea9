"""The inputs on which a text encoder is checked: prompts, through the source's own tokenizer."""

import numpy as np

from publisher.arrays import Arrays
from publisher.networks.probes import CheckInputs, Feeder, Probe
from publisher.template import GraphSpec


def _probes(spec: GraphSpec, fixed_batch: int | None, native_side: int | None) -> list[Probe]:
    tokens = spec.geometry.prompt_length
    return (
        [Probe(fixed_batch, tokens=tokens)] if fixed_batch else [Probe(3, tokens=tokens), Probe(1, tokens=9)]
    )


def _token_ids(source: Feeder, component: str, probe: Probe) -> Arrays:
    return {"input_ids": source.tokenize(component, probe)["input_ids"].astype(np.int32)}


CHECK_INPUTS = {"text_encoder": CheckInputs(_probes, _token_ids)}
