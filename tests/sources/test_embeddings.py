"""Textual inversions draw what diffusers' own `load_textual_inversion` draws."""

import compel
import pytest
import torch

import publisher
from publisher.errors import SourceError
from tests.building import build, manifest_of
from tests.drawing import SAME_IN_FP32, draw, psnr, torch_pipeline
from tests.sources.support import copy_of, opened, save
from tests.sources.test_lora import ONE

VECTORS = torch.randn(3, 32, generator=torch.Generator().manual_seed(0))
WIDE = torch.randn(3, 48, generator=torch.Generator().manual_seed(1))
TABLE = "text_model.embeddings.token_embedding.weight"


def pickled(content, path):
    torch.save(content, path)
    return path


FORMS = {
    "web UI": lambda folder: pickled(
        {
            "string_to_token": {"*": torch.tensor(265)},
            "string_to_param": {"*": torch.nn.Parameter(VECTORS)},
            "name": "zork",
            "step": 9,
        },
        folder / "other-name.pt",
    ),
    "first web UIs": lambda folder: pickled(
        {"string_to_param": torch.nn.ParameterDict({"*": VECTORS})}, folder / "zork.pt"
    ),
    "safetensors": lambda folder: save({"emb_params": VECTORS}, folder / "zork.safetensors"),
    "diffusers": lambda folder: pickled({"zork": VECTORS}, folder / "learned_embeds.bin"),
    "bare tensor": lambda folder: pickled(VECTORS, folder / "zork.pt"),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_token_and_rows(tiny, tmp_path, form):
    checkpoint = opened(tiny("sd15"), embeddings=[{"path": FORMS[form](tmp_path)}])
    assert (checkpoint.tokens, checkpoint.added_tokens) == (
        ("zork",),
        {"tokenizer": ["zork", "zork_1", "zork_2"]},
    )
    table, before = (
        each.networks["text_encoder"].tensors[TABLE].read() for each in (checkpoint, opened(tiny("sd15")))
    )
    assert table.tolist() == before.tolist() + VECTORS.tolist()


def assert_draws_alike(artifact, theirs, **arguments):
    (ours,) = draw(publisher.load_pipeline(artifact), **arguments)
    assert psnr(ours, draw(theirs, **arguments)[0]) > SAME_IN_FP32
    return ours


def test_sd2_keeps_its_padding_and_takes_the_word_in_any_case(tiny, tmp_path):
    files = [
        save({"emb_params": WIDE}, tmp_path / "a.safetensors"),
        save({"<b>": WIDE[0]}, tmp_path / "b.safetensors"),
    ]
    embeddings = [{"path": str(files[0]), "token": "EasyNegative"}, {"path": str(files[1])}]
    artifact = build(tmp_path, tiny("sd21"), embeddings=embeddings)
    theirs = torch_pipeline(tiny("sd21"))
    theirs.load_textual_inversion([{"easynegative": WIDE}, {"<b>": WIDE[0]}])
    picture = assert_draws_alike(artifact, theirs, prompt="the <b> cat!", negative_prompt="easynegative, fog")
    (typed,) = draw(
        publisher.load_pipeline(artifact), prompt="the <B> cat!", negative_prompt="EasyNegative, fog"
    )
    assert typed.tobytes() == picture.tobytes()
    assert "| Textual inversions | `EasyNegative`, `<b>` |" in (artifact / "README.md").read_text("utf-8")


@pytest.mark.parametrize("form", ["kohya", "two files", "bundled in a LoRA"])
def test_sdxl_takes_a_vector_for_each_text_encoder(tiny, tmp_path, form):
    theirs, both = torch_pipeline(tiny("sdxl-base")), {"clip_l": VECTORS, "clip_g": WIDE}
    theirs.load_textual_inversion(
        VECTORS, "zork", tokenizer=theirs.tokenizer, text_encoder=theirs.text_encoder
    )
    theirs.load_textual_inversion(
        WIDE, "zork", tokenizer=theirs.tokenizer_2, text_encoder=theirs.text_encoder_2
    )
    if form == "kohya":
        fields = {"embeddings": {"path": str(save(both, tmp_path / "zork.safetensors"))}}
    elif form == "two files":
        fields = {
            "embeddings": [
                {"path": str(save({"zork": t}, tmp_path / f"{n}.safetensors"))} for n, t in both.items()
            ]
        }
    else:
        bundle = ONE | {f"bundle_emb.zork.{name}": tensor for name, tensor in both.items()}
        fields = {"loras": {"path": str(save(bundle, tmp_path / "lora.safetensors")), "scale": 0}}
    assert_draws_alike(
        build(tmp_path, tiny("sdxl-base"), check="none", **fields), theirs, prompt="a zork of the sea"
    )


def test_tokens_that_were_saved_with_a_pipeline_are_kept_and_added_to(tiny, tmp_path):
    folder, theirs = copy_of(tiny("sd21"), tmp_path), torch_pipeline(tiny("sd21"))
    theirs.load_textual_inversion({"<zork>": WIDE})
    theirs.save_pretrained(folder)
    theirs.load_textual_inversion({"<new>": WIDE * 2})
    artifact = build(
        tmp_path, folder, embeddings={"path": str(save({"<new>": WIDE * 2}, tmp_path / "a.safetensors"))}
    )
    assert manifest_of(artifact)["tokens"] == ["<zork>", "<new>"]
    assert_draws_alike(artifact, theirs, prompt="a <zork> <new> cat")


@pytest.mark.parametrize(
    ("family", "tensors", "token", "message"),
    [
        ("sd21", {"emb_params": VECTORS}, None, "32 wide, and text_encoder needs one set that is 48 wide"),
        ("sdxl-base", {"emb_params": VECTORS}, None, "text_encoder_2 needs"),
        ("sd15", {"emb_params": VECTORS}, "Cat", "a word that the tokenizer already has"),
        ("sd15", {"emb_params": VECTORS * torch.nan}, None, "NaN"),
        ("sd15", {"emb_params": torch.ones(76, 32)}, None, "up to 75 vectors"),
        ("sd15", {"<a>": VECTORS, "<b>": VECTORS}, "c", "holds 2 tokens"),
        ("sd15", {"a\nb": VECTORS}, None, "token .* is not usable"),
        ("sd15", ONE, None, "holds no textual inversion"),
    ],
)
def test_what_does_not_fit_is_refused(tiny, tmp_path, family, tensors, token, message):
    with pytest.raises(SourceError, match=message):
        opened(
            tiny(family), embeddings=[{"path": save(tensors, tmp_path / "zork.safetensors"), "token": token}]
        )


@pytest.mark.parametrize(
    ("token", "message"), [("Zork", "both have the token Zork"), ("zork_3", "only by a number")]
)
def test_two_embeddings_cannot_share_a_token(tiny, tmp_path, token, message):
    other = {"path": save({token: VECTORS[:1] * 2}, tmp_path / "other.safetensors")}
    with pytest.raises(SourceError, match=message):
        opened(tiny("sd15"), embeddings=[{"path": FORMS["web UI"](tmp_path)}, other])


def test_what_loras_bundle_never_blocks_them(tiny, tmp_path):
    bundle = {
        "bundle_emb.zork.string_to_param.*": VECTORS,
        "bundle_emb.zork.string_to_token.*": torch.tensor(265),
    }
    bundle["bundle_emb.a.emb_params"] = VECTORS[:1] * 2
    loras = [{"path": save(ONE | bundle, tmp_path / f"{name}.safetensors")} for name in "xy"]
    checkpoint = opened(tiny("sd15"), loras=loras, embeddings=[{"path": FORMS["web UI"](tmp_path)}])
    assert sorted(checkpoint.added_tokens["tokenizer"]) == ["<a>", "zork", "zork_1", "zork_2"]


def test_compel_gets_every_vector_of_a_token_with_a_capital(tiny, tmp_path):
    embeddings = [{"path": str(FORMS["safetensors"](tmp_path)), "token": "Zork"}]
    pipeline = publisher.load_pipeline(build(tmp_path, tiny("sd15"), check="none", embeddings=embeddings))
    theirs = torch_pipeline(tiny("sd15"))
    theirs.load_textual_inversion({"zork": VECTORS})
    expected, _ = theirs.encode_prompt("the zork cat", "cpu", 1, False)
    torch.testing.assert_close(
        compel.CompelForSD(pipeline, compel.DiffusersTextualInversionManager(pipeline))(
            "the Zork cat"
        ).embeds,
        expected,
        atol=1e-4,
        rtol=0,
    )
