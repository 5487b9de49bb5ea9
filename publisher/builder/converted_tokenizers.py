"""The forms of a tokenizer that programs without transformers read: tokenizer.json, and OpenVINO IR."""

from collections.abc import Collection, Mapping
from functools import partial

import xxhash

from publisher import events, memos
from publisher.artifact.disk import written_out
from publisher.build_key import OPENVINO_TOOLS, tool_versions
from publisher.cache import Staleness, key_of
from publisher.checkpoint import Checkpoint
from publisher.code_hashes import all_build_code
from publisher.families.components import TOKENIZER_OF
from publisher.networks.kinds import settings_of
from publisher.recipe.spec import Variant
from publisher.targets.providers import TARGETS
from publisher.template import Frozen

_WHOLE = "tokenizer.json"


class ConvertedTokenizer(Frozen):
    files: dict[str, bytes]


def _convert(files: Mapping[str, bytes], name: str, positions: int, as_ir: bool) -> ConvertedTokenizer:
    with events.step(f"Converting {name}"), written_out(files) as folder:
        from publisher.runtime.tokenizers import load_tokenizer

        tokenizer = load_tokenizer(folder / name, positions)
        if not as_ir:
            return ConvertedTokenizer(files={_WHOLE: tokenizer.backend_tokenizer.to_str().encode()})
        from publisher.builder.openvino_tokenizer import tokenizer_ir

        return ConvertedTokenizer(files=tokenizer_ir(tokenizer, name))


def converted_tokenizers(
    checkpoint: Checkpoint,
    variant: Variant,
    components: Collection[str],
    small: Mapping[str, bytes],
    is_stale: Staleness,
) -> dict[str, bytes]:
    """The files to add to `small`, which are the variant's other small files."""
    as_ir, added = variant.format == "openvino", dict[str, bytes]()
    for encoder, name in TOKENIZER_OF.items():
        own = {path: data for path, data in small.items() if path.startswith(f"{name}/")}
        lacks_whole = TARGETS[variant.target].is_for_browsers and f"{name}/{_WHOLE}" not in own
        if encoder not in components or not own or not (as_ir or lacks_whole):
            continue
        network = checkpoint.networks[encoder]
        positions = settings_of(network.class_name, network.config).prompt_length
        hashes = {path: xxhash.xxh3_128_hexdigest(data) for path, data in own.items()}
        key = key_of(hashes, positions, as_ir, tool_versions(*OPENVINO_TOOLS), all_build_code())
        convert = partial(_convert, own, name, positions, as_ir)
        converted = memos.memoized("templates", key, ConvertedTokenizer, convert, is_stale)
        added |= {f"{name}/{file}": data for file, data in converted.files.items()}
    return added
