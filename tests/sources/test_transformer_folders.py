"""Diffusers folders of the transformer families: their geometry, their tokenizers, and what is refused."""

import shutil
import struct

import pytest
import transformers

from publisher.builder.public_fields import public_file
from publisher.errors import SourceError
from publisher.families.known import recognise
from publisher.recipe.spec import Embedding, Location, Sampling
from publisher.sources import estimate
from publisher.sources.locations import pinning
from publisher.sources.locations.places import Listing, Place
from publisher.sources.opening import open_checkpoint
from tests.sources.support import assert_same_weights, copy_of, edit_json, opened, recipe_of, save, weights_in
from tests.sources.test_hub import fetched
from tests.transformer_models import CHAT_TEMPLATE, PIPELINES, T5_PIECES

KLEIN, Z_IMAGE, SCHNELL, DEV, MEDIUM, LARGE = PIPELINES
PROMPTS = ["a cat", "the  cat, <think> a hat!", ""]


@pytest.mark.parametrize(
    ("family", "geometry", "read_layers"),
    [
        (KLEIN, (0, 512, None, 1), [9, 18, 27]),
        (Z_IMAGE, (0, 512, None, 1), [-2]),
        (SCHNELL, (77, 256, 32, 1), None),
        (DEV, (77, 512, 32, 1), None),
        (MEDIUM, (77, 256, 72, 2), None),
        (LARGE, (77, 256, 72, 2), None),
    ],
)
def test_a_folder_gives_its_family_and_geometry(tiny, family, geometry, read_layers):
    checkpoint = opened(tiny(family))
    found = checkpoint.geometry
    assert (
        found.prompt_length,
        found.long_prompt_length,
        found.pooled_width,
        found.rows_per_picture,
    ) == geometry
    assert checkpoint.networks["text_encoder"].config.get("read_layers") == read_layers
    assert (checkpoint.family, checkpoint.tokens, checkpoint.notes) == (family, (), ())


@pytest.mark.parametrize(
    "config",
    [
        {"_class_name": "Flux2Transformer2DModel", "joint_attention_dim": 12288},
        {"_class_name": "SD3Transformer2DModel", "num_layers": 24},
        {"_class_name": "FluxTransformer2DModel", "guidance_embeds": True},
    ],
)
def test_a_non_commercial_model_is_not_taken_for_its_freer_relative(config):
    assert recognise(config).is_non_commercial


def test_sd3_opens_without_its_t5(tiny, tmp_path):
    folder = copy_of(tiny(MEDIUM), tmp_path)
    edit_json(folder / "model_index.json", text_encoder_3=[None, None], tokenizer_3=[None, None])
    checkpoint = opened(folder)
    assert ("text_encoder_3" in checkpoint.networks, checkpoint.geometry) == (
        False,
        opened(tiny(MEDIUM)).geometry,
    )


def test_one_set_of_shards_is_downloaded_and_no_single_file(remote, tiny, tmp_path):
    folder = copy_of(tiny(MEDIUM), tmp_path)
    t5, shards = folder / "text_encoder_3", set()
    tensors = list(weights_in(t5).items())
    (t5 / "model.safetensors").unlink()
    for number in (1, 2):
        shards.add(save(dict(tensors[number - 1 :: 2]), t5 / f"model-0000{number}-of-00002.safetensors").name)
        (t5 / f"model.fp16-0000{number}-of-00002.safetensors").write_bytes(b"spare")
    remote.seed("acme/model", folder)
    remote.seed(
        "acme/model", dict.fromkeys(("sd3.5.safetensors", "text_encoders/t5xxl.safetensors"), b"spare")
    )
    assert_same_weights(opened({"repo": "acme/model"}), opened(tiny(MEDIUM)))
    weights = {path for path in fetched(remote) if path.endswith(".safetensors")}
    assert len(weights) == 6
    assert {f"text_encoder_3/{name}" for name in shards} <= weights


def _field(number, data):
    assert len(data) < 128
    return bytes([number << 3 | 2, len(data)]) + data


def only_spiece(folder):
    """SentencePiece's own format, with a map of characters that changes none."""
    scores = (0.0 if at < 3 else -5.0 for at in range(len(T5_PIECES)))
    pieces = (_field(1, piece.encode()) + b"\x15" + struct.pack("<f", next(scores)) for piece in T5_PIECES)
    model = b"".join(_field(1, piece) for piece in pieces)
    empty_map = struct.pack("<I", 1024) + bytes(1024)
    (folder / "spiece.model").write_bytes(model + b"\x1a\x87\x08\x12\x84\x08" + empty_map)
    (folder / "tokenizer.json").unlink()


def template_in_config(folder):
    (folder / "chat_template.jinja").unlink()
    edit_json(folder / "tokenizer_config.json", chat_template=CHAT_TEMPLATE)


def saved_anew(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    shutil.rmtree(folder)
    tokenizer.save_pretrained(folder)


def ids_from(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": "a cat"}]
    options = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": False}
    wrapped = [tokenizer.apply_chat_template(chat, **options)] if tokenizer.chat_template else []
    return tokenizer(PROMPTS + wrapped, padding="max_length", max_length=64, truncation=True).input_ids


@pytest.mark.parametrize(
    ("family", "name", "change"),
    [
        (KLEIN, "tokenizer", str),
        (KLEIN, "tokenizer", template_in_config),
        (KLEIN, "tokenizer", saved_anew),
        (DEV, "tokenizer_2", str),
        (DEV, "tokenizer_2", only_spiece),
    ],
)
def test_a_published_tokenizer_gives_the_sources_ids(tiny, tmp_path, family, name, change):
    folder = copy_of(tiny(family), tmp_path)
    change(folder / name)
    checkpoint = opened(folder)
    published = {path: public_file(path, data) for path, data in checkpoint.files.items()}
    for label, files in (("published", published), ("originals", checkpoint.originals)):
        for path, data in files.items():
            (tmp_path / label / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / label / path).write_bytes(data)
        assert ids_from(tmp_path / label / name) == ids_from(tiny(family) / name)


def test_the_chat_template_is_pinned(tiny, tmp_path):
    folder = copy_of(tiny(KLEIN), tmp_path)
    before = pinning.pin(recipe_of(folder))
    (folder / "tokenizer/chat_template.jinja").write_text(CHAT_TEMPLATE + "x")
    assert pinning.pin(recipe_of(folder)) != before


def editing(path, **changes):
    return lambda folder: edit_json(folder / path, **changes)


def cut_spiece(folder):
    only_spiece(folder / "tokenizer_2")
    model = folder / "tokenizer_2/spiece.model"
    model.write_bytes(model.read_bytes()[:500])


def exported(folder):
    (folder / "transformer/diffusion_pytorch_model.safetensors").rename(folder / "transformer/model.onnx")


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        *(
            (family, editing("model_index.json", _class_name=name), f"is a {name}, by its")
            for family, name in (
                (DEV, "FluxKontextPipeline"),
                (DEV, "FluxFillPipeline"),
                (DEV, "FluxPriorReduxPipeline"),
                (KLEIN, "Flux2Pipeline"),
                (Z_IMAGE, "ZImageOmniPipeline"),
            )
        ),
        (DEV, exported, "is an ONNX export of a FluxPipeline"),
        (DEV, editing("model_index.json", _class_name="ZImagePipeline"), "only Qwen3Model or"),
        (DEV, editing("transformer/config.json", in_channels=384, out_channels=64), "the Fill and Control"),
        (DEV, editing("text_encoder_2/config.json", d_model=64), "wrong joint_attention_dim"),
        (Z_IMAGE, editing("text_encoder/config.json", hidden_size=64), "wrong cap_feat_dim"),
        (MEDIUM, editing("text_encoder/config.json", projection_dim=8), "wrong pooled_projection_dim"),
        (MEDIUM, editing("vae/config.json", latent_channels=4), "wrong latent_channels"),
        (DEV, editing("vae/config.json", shift_factor=None), "wrong shift_factor"),
        (DEV, editing("scheduler/scheduler_config.json", shift="3"), "wrong shift"),
        (DEV, editing("text_encoder_2/config.json", vocab_size=50), "wrong vocab_size"),
        (DEV, editing("tokenizer_2/tokenizer.json", model={"vocab": {"a": 1}}), "is not a T5 tokenizer"),
        (DEV, cut_spiece, "spiece.model is damaged"),
        (KLEIN, editing("text_encoder/config.json", num_hidden_layers=20), "the pipeline reads layer 27"),
        (KLEIN, lambda f: (f / "tokenizer/chat_template.jinja").unlink(), "has no chat template"),
        (KLEIN, lambda f: (f / "tokenizer/chat_template.jinja").write_text(CHAT_TEMPLATE[:70]), "is damaged"),
        (KLEIN, lambda f: (f / "tokenizer/merges.txt").write_text("c a\n"), "merges.txt is incomplete"),
    ],
)
def test_a_wrong_folder_is_refused_with_its_cause(tiny, tmp_path, family, change, message):
    folder = copy_of(tiny(family), tmp_path)
    change(folder)
    recipe = recipe_of(folder)
    with pytest.raises(SourceError, match=message):
        open_checkpoint(recipe, pinning.pin(recipe), read_back=pytest.fail)


def test_fields_that_do_not_apply_are_refused(tiny):
    anywhere = {"path": tiny("vae")}
    for source, fields, message in (
        ({"prediction_type": "epsilon"}, {}, "`prediction_type` is for"),
        ({"zero_terminal_snr": False}, {}, "`zero_terminal_snr` is for"),
        ({"ema": True}, {}, "`ema: true`"),
        ({}, {"clip_skip": 2}, "`clip_skip` is for"),
        ({}, {"controlnets": {"a": Location(**anywhere)}}, "`controlnets` is for"),
        ({}, {"embeddings": (Embedding(**anywhere),)}, "`embeddings` is for"),
        ({}, {"components": ("unet",)}, "has no unet"),
        ({}, {"sampling": Sampling(size=(520, 512))}, "needs multiples of 16"),
    ):
        with pytest.raises(SourceError, match=message):
            opened({"path": tiny(DEV)} | source, **fields)


class Sizes(Listing):
    """A repository of which only the sizes of the files are known."""

    def __init__(self, sizes):
        super().__init__(sizes)
        self.sizes = sizes

    label = fingerprint = staticmethod(str)

    def fetch(self, path):
        raise AssertionError(f"{path} was downloaded")

    def size(self, path):
        return int(self.sizes[str(path)])

    def is_at_hand(self, path):
        return False


def folder_of(**sizes):
    return {"model_index.json": 1} | {f"{name}/model.safetensors": size for name, size in sizes.items()}


@pytest.mark.parametrize(
    ("sizes", "file", "billions"),
    [
        # Z-Image's transformer is stored in fp32, and FLUX.1's in half of that.
        (folder_of(transformer=24.62e9, text_encoder=8.04e9), "", {"transformer": 6.2, "text_encoder": 3.9}),
        (
            folder_of(transformer=23.8e9, text_encoder_2=9.52e9),
            "",
            {"transformer": 11.9, "text_encoder_2": 4.8},
        ),
        (folder_of(transformer=7.75e9, text_encoder=8.04e9), "", {"transformer": 3.9, "text_encoder": 3.1}),
        ({"flux-2-klein-4b.safetensors": 7.75e9}, None, {"transformer": 3.9, "text_encoder": 3.1}),
        ({"flux1-dev-Q4_0.gguf": 6.8e9}, None, {"transformer": 11.9, "text_encoder_2": 4.8}),
        ({"mix.safetensors": 23.8e9}, None, {"transformer": 11.9}),
        ({"mix.safetensors": 7.7e9}, None, {"unet": 0.9}),
    ],
)
def test_full_sizes_are_estimated_with_no_download(monkeypatch, sizes, file, billions):
    place = Place(Sizes(sizes)) / (next(iter(sizes)) if file is None else file)
    monkeypatch.setattr(estimate, "locate", lambda *_: place)
    monkeypatch.setattr(estimate, "family_place", lambda _: Place(Sizes({})))
    recipe = recipe_of({"repo": "acme/model", "revision": "0" * 40})
    parameters = estimate.estimate(recipe, pinning.pin(recipe)).parameters
    assert {name: round(parameters[name] / 1e9, 1) for name in billions} == billions
