"""`publisher generate`."""

import math
import os
import secrets
from dataclasses import asdict
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from publisher import events
from publisher.cli.options import json_option
from publisher.cli.registry_options import from_option
from publisher.cli.render import echo, print_json, print_table
from publisher.errors import PublisherError
from publisher.recipe.vocabulary import parse_size, scheduler_name, sigmas_name, spacing_name
from publisher.schedulers import SCHEDULERS, SIGMAS, SPACINGS

if TYPE_CHECKING:
    from publisher.runtime.profiling import Profile

_PICTURE = click.Path(exists=True, dir_okay=False, path_type=Path)
_SLOWEST_OPERATORS = 12


def _finite(context: click.Context, option: click.Parameter, value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise click.BadParameter("must be a finite number.")
    return value


def _text(context: click.Context, option: click.Parameter, value: str | None) -> str | None:
    try:
        (value or "").encode()
    except UnicodeEncodeError:
        raise click.BadParameter("has bytes that are not text in this terminal's encoding.") from None
    return value


def _png(context: click.Context, option: click.Parameter, path: Path) -> Path:
    if path.suffix.lower() != ".png":
        raise click.BadParameter("must end in .png, the format that holds the prompt and seed.")
    return path


def _controls(
    context: click.Context, option: click.Parameter, values: tuple[str, ...]
) -> list[tuple[str, Path]]:
    pairs = [value.partition("=") for value in values]
    if not all(name and file for name, _, file in pairs):
        raise click.BadParameter("must be a ControlNet's name and a picture, such as canny=edges.png.")
    # A shell expands no ~ after an equals sign.
    files = (os.path.expanduser(file) for _, _, file in pairs)  # noqa: PTH111
    paths = (Path(str(_PICTURE.convert(file, option, context))) for file in files)
    return [(name.lower(), path) for (name, _, _), path in zip(pairs, paths, strict=True)]


def _print_profile(profile: "Profile") -> None:
    echo()
    print_table(
        ["COMPONENT", "LOAD", "RUNS", "EACH", "TOTAL"],
        [
            [
                row.component,
                f"{row.load_seconds:.2f} s",
                row.runs,
                f"{row.seconds / row.runs * 1000:.1f} ms",
                f"{row.seconds:.2f} s",
            ]
            for row in profile.components
        ],
    )
    whole = sum(row.seconds for row in profile.operators) or 1
    echo()
    print_table(
        ["OPERATOR", "COMPONENT", "ON", "TOTAL", "SHARE"],
        [
            [row.operator, row.component, row.device, f"{row.seconds:.3f} s", f"{row.seconds / whole:.1%}"]
            for row in profile.operators[:_SLOWEST_OPERATORS]
        ],
    )


@click.command()
@click.argument("model", metavar="DIR_OR_REF")
@click.option(
    "--prompt", required=True, callback=_text, help="What to draw. A notice says if the model cuts it."
)
@click.option(
    "--negative-prompt", callback=_text, help="What to keep out of the picture. Default: the model's."
)
@click.option("--weighted", is_flag=True, help="Read (word:1.2), (word), [word] and BREAK in both prompts.")
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    callback=_png,
    metavar="OUT.png",
    help="Where to save it. A batch is saved as OUT-1.png, OUT-2.png and so on. "
    "Only a picture that `generate` made is replaced.",
)
@click.option(
    "--size",
    type=parse_size,
    metavar="WxH",
    help="Multiples of 8, or of 16 for a transformer. Default: the image's or the model's.",
)
@click.option(
    "--steps",
    type=click.IntRange(1, 999),
    metavar="N",
    help="Denoising steps. Default: the model's, or else 50.",
)
@click.option(
    "--seed",
    type=click.IntRange(0, 2**63 - 1),
    metavar="N",
    help="Default: a random one, which the PNG records.",
)
@click.option(
    "--guidance",
    type=click.FloatRange(min=0),
    callback=_finite,
    metavar="SCALE",
    help="How closely to follow the prompt. Default: the model's, or else 7.5, and 5 for SDXL.",
)
@click.option(
    "--scheduler",
    type=scheduler_name,
    metavar="NAME",
    shell_complete=lambda context, option, start: [name for name in SCHEDULERS if name.startswith(start)],
    help=f"One of {', '.join(SCHEDULERS)}, or a name such as 'DPM++ 2M Karras'. Default: the model's.",
)
@click.option(
    "--spacing",
    type=spacing_name,
    metavar="NAME",
    help=f"Which timesteps the steps fall on: {', '.join(SPACINGS)}. Default: the model's.",
)
@click.option(
    "--sigmas",
    type=sigmas_name,
    metavar="NAME",
    help=f"How the noise levels of the steps are spread: {', '.join(SIGMAS)}. Default: the model's.",
)
@click.option(
    "--batch",
    type=click.IntRange(1, 64),
    default=1,
    metavar="N",
    help="Pictures to make, with seeds that count up.",
)
@click.option("--image", type=_PICTURE, help="A picture to start from, or for FLUX.2 klein to edit.")
@click.option("--mask", type=_PICTURE, help="With --image: white is redrawn and black is kept.")
@click.option(
    "--strength",
    type=click.FloatRange(0, 1, min_open=True),
    callback=_finite,
    metavar="FRACTION",
    help="With --image: how far to depart from it.",
)
@click.option(
    "--image-guidance",
    type=click.FloatRange(min=1),
    callback=_finite,
    metavar="SCALE",
    help="With --image and an editing model: how closely to keep to the image. Default: 1.5.",
)
@click.option(
    "--control",
    multiple=True,
    callback=_controls,
    metavar="NAME=PICTURE",
    help="Steer with the artifact's ControlNet NAME. PICTURE is what that takes, such as edges. Repeatable.",
)
@click.option(
    "--control-scale",
    multiple=True,
    type=click.FloatRange(0, 100),
    callback=lambda context, option, values: [_finite(context, option, value) for value in values],
    metavar="SCALE",
    help="How strongly to steer: once for all the --control options, or once for each. Default: 1.",
)
@click.option("--refiner", metavar="DIR_OR_REF", help="An SDXL refiner for the last steps.")
@click.option(
    "--refine-from",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    callback=_finite,
    metavar="FRACTION",
    help="With --refiner: where it takes over. Default: 0.8.",
)
@from_option
@click.option("--offline", is_flag=True, help="Use the copy that an earlier pull verified.")
@click.option(
    "--device",
    metavar="NAME",
    help="Run on this target's provider instead of the variant's own. For openvino: CPU, GPU or NPU.",
)
@click.option(
    "--profile", "profiled", is_flag=True, help="Show time per component and the slowest operators."
)
@json_option
def command(model: str, output: Path, profiled: bool, as_json: bool, **options: Any) -> None:
    """Make pictures with an artifact: from text, from an image, or by inpainting.

    \b
    Examples:
      publisher generate acme/sd15-onnx:fp16-cuda --prompt "a lighthouse at dusk" -o lighthouse.png
      publisher generate model --prompt "as a watercolour" --image photo.jpg --strength 0.6 -o art.png
      publisher generate model --prompt "a red door" --image house.png --mask door.png -o house2.png
      publisher generate model --prompt "a glass house" --control canny=edges.png -o house3.png
      publisher generate sdxl --refiner refiner --prompt "a fox" --steps 30 --seed 7 -o fox.png
    """
    for option, needed in (
        ("mask", "image"),
        ("strength", "image"),
        ("image_guidance", "image"),
        ("control_scale", "control"),
        ("refine_from", "refiner"),
    ):
        if options[option] not in (None, []) and not options[needed]:
            raise click.UsageError(f"--{option.replace('_', '-')} needs --{needed}.")
    controls, scales = options["control"], options["control_scale"] or [1.0]
    if len(scales) not in (1, len(controls)):
        raise click.UsageError(
            f"Give --control-scale once, or once for each of the {len(controls)} --control."
        )

    from publisher import generator

    generator.require_generate_extra()
    from publisher.runtime.image_files import (
        is_generated,
        read_control_picture,
        read_mask,
        read_picture,
        save_png,
    )

    image = options["image"] and read_picture(options["image"])
    mask = options["mask"] and read_mask(options["mask"])
    steering = [read_control_picture(file) for _, file in controls]
    inputs = [*filter(None, (options["image"], options["mask"])), *(file for _, file in controls)]
    numbers = range(1, options["batch"] + 1)
    paths = (
        [output.with_stem(f"{output.stem}-{number}") for number in numbers] if len(numbers) > 1 else [output]
    )
    for path in filter(Path.exists, paths):
        if any(map(path.samefile, inputs)):
            raise PublisherError(f"{path} is an input of this command. Name another file with -o.")
        if not is_generated(path):
            raise PublisherError(f"{path} exists, and `generate` did not make it. Name another file with -o.")
    output.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(output.parent, os.W_OK):
        raise click.UsageError(f"Cannot write to the folder {output.parent}.")
    base, refiner = (
        None
        if ref is None
        else generator.open_model(ref, **{name: options[name] for name in ("source", "device", "offline")})
        for ref in (model, options["refiner"])
    )
    assert base is not None

    from publisher.runtime.drawing import Control, Request
    from publisher.runtime.generation import REFINE_FROM, generate
    from publisher.runtime.pipelines import Choices
    from publisher.runtime.profiling import Profile

    first = secrets.randbelow(2**32) if options["seed"] is None else options["seed"]
    request = Request(
        seeds=tuple(range(first, first + options["batch"])),
        image=image,
        mask=mask,
        controls=tuple(map(Control, (name for name, _ in controls), steering, cycle(scales))),
        **{
            name: options[name]
            for name in (
                "prompt",
                "negative_prompt",
                "size",
                "steps",
                "guidance",
                "strength",
                "image_guidance",
            )
        },
    )
    profile = Profile([], []) if profiled else None
    pictures = generate(
        base,
        request,
        Choices(**{name: options[name] for name in ("scheduler", "spacing", "sigmas", "weighted")}),
        refiner=refiner,
        refine_from=options["refine_from"] or REFINE_FROM,
        profile=profile,
    )
    saved = []
    for path, picture in zip(paths, pictures, strict=True):
        save_png(picture.image, path, picture.record)
        saved.append({"path": path, "flagged": picture.flagged, **picture.record})
        if picture.flagged:
            events.notice(
                f"{path} is black: the model's safety checker flagged it. Try another prompt or seed."
            )
        if not as_json:
            echo(f"{path}  {picture.image.width}x{picture.image.height}  seed {picture.record['seed']}")
    if as_json:
        print_json({"pictures": saved, "profile": profile and asdict(profile)})
    elif profile:
        _print_profile(profile)
