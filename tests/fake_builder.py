"""Stands in for the builder, so that a publish takes milliseconds. All that follows a build is real.

The source's revision seeds the UNet and the precision seeds the VAE; all variants share the text encoder.
"""

import os

from publisher.artifact.manifest import STATED_FIELDS
from publisher.build_key import build_key, samples_key, tools_for
from publisher.cache import cache_area
from publisher.errors import CheckError
from publisher.sources.estimate import SourceEstimate
from tests.bundles import COMPONENTS, WEIGHTS_SIZE, make_bundle, make_contents

FAILING_OPSET = 14
built = []


def contents_of(revision, precision="fp32"):
    seeds = {
        "text_encoder": 0,
        "unet": f"{revision}{os.environ.get('FAKE_DRIFT', '')}",
        "vae_decoder": precision,
    }
    return make_contents(seeds, int(os.environ.get("FAKE_SIZE", WEIGHTS_SIZE)))


def estimate(recipe, lineage):
    return SourceEstimate(dict.fromkeys(COMPONENTS, WEIGHTS_SIZE / 4), 0, ())


def build_bundles(recipe, tags, lineage, *, check="quick", rebuild=False, to_redraw=None):
    for tag in tags:
        built.append(f"{recipe.name}:{tag}")
        variant = recipe.variants[tag]
        if variant.opset == FAILING_OPSET:
            yield tag, CheckError("unet does not match its source")
            continue
        bundle = make_bundle(
            contents=contents_of(int(lineage.source.revision, 16), variant.precision),
            folder=cache_area("components") / f"{recipe.name}-{tag}-{os.getpid()}",
            name=recipe.name,
            tag=tag,
            **recipe.model_dump(include=STATED_FIELDS),
            build_key=build_key(recipe, tag, lineage, check, ["sd15", "unet"]),
            variant=variant,
            lineage=lineage,
            tools=tools_for(recipe, tag),
            check=check,
            samples_key=None if check == "none" else samples_key(recipe),
        )
        yield tag, bundle
