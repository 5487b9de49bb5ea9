"""The sampling settings that the makers of distilled and EDM models give for them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from publisher.recipe.spec import Sampling


@dataclass(frozen=True)
class Preset:
    """`scheduler` is a short name, or None if none can sample it.

    `options` are further fields of its config.
    """

    title: str
    scheduler: str | None
    sampling: Sampling
    options: Mapping[str, Any] = field(default_factory=dict)
    is_edm: bool = False


def _few_steps(title: str, scheduler: str, steps: int, guidance: float | None, **options: Any) -> Preset:
    # A few steps must start from pure noise. With the usual spacing, a single step would run at t=1.
    return Preset(title, scheduler, Sampling(steps=steps, guidance=guidance, spacing="trailing"), options)


TURBO = _few_steps("a Turbo model", "euler-a", 1, 0)
TURBO_SIZE = (512, 512)
LCM = _few_steps("a latent consistency model", "lcm", 4, 1)
# Its guidance is an input of the UNet, and keeps the usual scale.
GUIDED_LCM = _few_steps("a latent consistency model", "lcm", 4, None)
TCD = _few_steps("a TCD model", "tcd", 4, 1)
PLAYGROUND = Preset("Playground 2.5", "dpm++", Sampling(steps=50, guidance=3), is_edm=True)
EDM = Preset("an EDM model", "euler", Sampling(), is_edm=True)
_ONE_ODD_STEP = Preset("a model that takes one step at a timestep of its own", None, Sampling())
_MIX = Sampling(steps=6, guidance=2, sigmas="karras")


def _words(name: str) -> str:
    """In lower case with single dashes, and with words that were run together set apart."""
    words = re.findall(r"LoRA|[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+", name[:300])
    return f"-{'-'.join(words).lower()}-"


def named_by_makers(name: str) -> Preset | None:
    """The preset of a file or repository that still has its makers' name.

    Most say what they are in no other way.
    """
    words = _words(name)
    count = re.search(r"-([1-9]|1[0-6])-steps?-", words)
    steps = int(count[1]) if count else None
    # Many merges have "turbo" somewhere in their names, and take more steps at a larger size.
    if re.fullmatch(
        r"-(sd-?|stable-diffusion-)((xl|v|[0-9]+)-)*turbo-((v|fp|[0-9]+|safetensors|ckpt)-)*", words
    ):
        return TURBO
    if "-lightning-" in words and steps:
        predicts = {"prediction_type": "sample"} if "-x-0-" in words else {}
        return _few_steps("a Lightning model", "euler", steps, 0, **predicts)
    if "-dmd-2-" in words and steps:
        if steps == 1:
            return _ONE_ODD_STEP
        return _few_steps("a DMD2 model", "lcm", steps, 0, original_inference_steps=1000)
    if re.search(r"-hyper-sd(xl)?-", words) and steps:
        if steps == 1:
            return _few_steps("a Hyper-SD model", "tcd", 1, 0) if "-lora-" in words else _ONE_ODD_STEP
        return _few_steps("a Hyper-SD model", "ddim", steps, 5 if "-cfg-" in words else 0)
    if re.search(r"-pcm-sd.*-(small|normal)cfg-", words) and steps:
        return _few_steps("a phased consistency model", "ddim", steps, 7.5 if "-normalcfg-" in words else 0)
    if re.search(r"-lcm(like)?-(sd(xl|v?(-[0-9]+)+)-)?lora-", words):
        return LCM
    if re.search(r"-tcd-sd.*-lora-", words):
        return TCD
    return PLAYGROUND if "-playground-v-2-5-" in words else None


def suggested_by_name(name: str, *, zero_snr: bool) -> Preset | None:
    """Usual settings for a community model whose name hints at distillation.

    Too unsure for a build to act on.
    """
    words = _words(name)
    if "-lcm-" in words:
        return LCM
    # At the start of a name, or before "real", these words are about the pictures.
    word = re.search(r".-(lightning|turbo|hyper)-(?!real|detail)", words)
    return (
        Preset(f"a {word[1].title()} mix", "dpm++-2m-sde" if zero_snr else "dpm++-sde", _MIX)
        if word
        else None
    )
