import json
from pathlib import Path

import pytest

from publisher.errors import RecipeError
from publisher.recipe import document
from publisher.recipe.loader import load_recipe, load_recipes, select_variants
from publisher.recipe.spec import Location, Lora, Sample, Source, Variant
from publisher.targets.providers import TARGETS

HEAD = "name: demo\nlicense: mit\nsource: {repo: acme/demo}\n"
SHA = "ab" * 32


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(content):
        Path("r.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return load_recipe("r.yaml")

    return load


@pytest.fixture
def refusal(load):
    def refusal(content):
        with pytest.raises(RecipeError) as caught:
            load(content)
        return str(caught.value)

    return refusal


def test_a_recipe_without_variants_has_one_for_the_cpu(load):
    assert load(HEAD).variants == {"fp32-cpu": Variant()}


def test_every_field_is_resolved(tmp_path):
    folder = tmp_path.resolve() / "recipes"
    (folder / "models" / "config").mkdir(parents=True)
    (folder / "models" / "a b.ckpt").touch()
    (folder / "card.md").touch()
    (folder / "r.yaml").write_text(rf"""
name: demo
license: Apache-2.0
source: {{path: 'models\a b.ckpt', family: SD1.5, config: models/config, ema: yes, prediction_type: v}}
vae: {{repo: https://huggingface.co/acme/vae/, revision: 1.10, file: ./vae.pt}}
loras:
  - {{url: "https://example.org/a?b=c", sha256: {SHA.upper()}, scale: -0.5}}
clip_skip: 2
scheduler: Euler a
components: [unet, vae]
safety_checker: off
shard_size: 1.5 GB
calibration_prompts: no
samples: {{prompt: 1984, seed: 7, steps: 3, size: 512}}
card: {{text: Hello, template: card.md, tags: art}}
variants:
  1.10:
    precision: FP16
    target: DML
    opset: 15
    size: 512X768
    batch: 2
    precisions: {{vae_decoder: half, vae: float32}}
    fp32_io: true
    keep_fp32: [unet.conv_out, vae.mid_block.*]
""")
    recipe = load_recipe(folder / "r.yaml")

    assert recipe.license == "apache-2.0"
    assert recipe.source == Source(
        path=folder / "models" / "a b.ckpt",
        family="sd15",
        config=folder / "models" / "config",
        ema=True,
        prediction_type="v_prediction",
    )
    assert recipe.vae == Location(repo="acme/vae", revision="1.10", file="vae.pt")
    assert recipe.loras == (Lora(url="https://example.org/a?b=c", sha256=SHA, scale=-0.5),)
    assert (recipe.clip_skip, recipe.scheduler) == (2, "euler-a")
    assert recipe.components == ("unet", "vae_decoder", "vae_encoder")
    assert (recipe.safety_checker, recipe.shard_size) == (False, 1_500_000_000)
    assert recipe.calibration_prompts == ("no",)
    assert recipe.samples == (Sample(prompt="1984", seed=7, steps=3, size=(512, 512)),)
    assert (recipe.card.text, recipe.card.template, recipe.card.tags) == (
        "Hello",
        folder / "card.md",
        ("art",),
    )
    assert recipe.variants == {
        "1.10": Variant(
            precision="fp16",
            target="directml",
            opset=15,
            size=(512, 768),
            batch=2,
            precisions={"vae_encoder": "fp32", "vae_decoder": "fp16"},
            fp32_io=True,
            keep_fp32=("unet.conv_out", "vae_encoder.mid_block.*", "vae_decoder.mid_block.*"),
        )
    }


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: f"---\n{text}...\n".encode(),
        lambda text: f"{text}---\n".encode(),
        lambda text: text.rstrip().encode(),
    ],
)
def test_the_way_a_file_was_saved_changes_nothing(load, saved):
    text = HEAD + "card:\n  text: |-\n    Café\n    au lait\n"
    assert load(saved(text)) == load(text)


@pytest.mark.parametrize("revision", ["0123456", "1e5", "1.10", "1" * 40, "2024-01-01", "no"])
def test_a_revision_that_looks_like_a_number_keeps_its_text(load, revision):
    recipe = load(f"name: demo\nlicense: mit\nsource: {{repo: a/b, revision: {revision}}}")
    assert recipe.source.revision == revision


def test_anchors_and_merge_keys(load):
    recipe = load(
        HEAD + "variants:\n  a: &gpu {precision: fp16, target: cuda}\n  b: {<<: *gpu, target: directml}"
    )
    assert [(v.precision, v.target) for v in recipe.variants.values()] == [
        ("fp16", "cuda"),
        ("fp16", "directml"),
    ]


def test_all_problems_come_at_once_with_their_lines(refusal):
    message = refusal("""\
name: ../up
license: mit
license: mit
source:
  repo: acme/demo
  revison: main
variants:
  a: {precision: fp64}
  b:
    target: cuda
    opset: 21
  c: {target: rocm, batch: 0}
""")
    assert message.splitlines() == [
        "7 problems in r.yaml:",
        "  r.yaml:1: name: not a usable name: use letters, digits, '.', '_' and '-', "
        "and start and end with a letter or digit.",
        "  r.yaml:3: `license` is given twice; the first is on line 2.",
        "  r.yaml:6: source.revison: unknown field. Did you mean revision? "
        "Choose from: repo, revision, file, path, url, sha256, family, config, ema, prediction_type, "
        "zero_terminal_snr.",
        "  r.yaml:8: variants.a.precision: `fp64` is not known. Did you mean fp16? "
        "Choose from: fp32, fp16, bf16, int8.",
        "  r.yaml:11: variants.b.opset: the cuda target takes opsets 14 to 18, not 21.",
        "  r.yaml:12: variants.c.target: onnxruntime dropped its ROCm provider in 1.23. "
        "For AMD GPUs on Linux use migraphx.",
        "  r.yaml:12: variants.c.batch: must be greater than or equal to 1.",
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("variants: {a: {target: cuda, precision: int8}}", "int8 is for: cpu"),
        ("variants: {a: {target: cuda, precisions: {unet: int8}}}", "precisions.unet: the cuda target takes"),
        ("variants: {a: {format: openvino}}", "needs `target: openvino`"),
        ("variants: {a: {size: 500x512}}", "multiple of 8"),
        ("variants: {a: {size: [512, 512]}}", "WIDTHxHEIGHT"),
        ("variants: {a: {keep_fp32: conv_out}}", "must start with a component"),
        ("variants: {fp16-cuda: }", "the tag says fp16, but the default is fp32"),
        ("variants: {fp16-cuda: {precision: fp16}}", "the tag says cuda, but the default is cpu"),
        ("variants: {a: , A: }", "the tag A is taken"),
        ("variants: {a.r3: }", "names a release"),
        ("variants: {main: }", "not a usable name"),
        ("variants: {nul: }", "Windows reserves"),
        ("variants: {default: }", "kept for the alias"),
        ("variants: {}", "must not be empty"),
        ("variants: [fp16]", "must be a mapping"),
        ("matrix: {precision: int8, target: [cpu, cuda]}", "Use `exclude`"),
        ("matrix: {target: cuda, exclude: {target: cpu}}", "matches no combination"),
        ("matrix: {target: cuda, exclude: {target: cuda}}", "excludes every combination"),
        ("matrix: [{target: cuda}, {target: cuda}]", "fp32-cuda is taken"),
        (
            f"matrix: {{batch: {list(range(1, 65))}, size: {list(range(8, 800, 8))}}}",
            "more than 1000 variants",
        ),
        ("vae: {}", "exactly one of repo, path and url"),
        ("vae: acme/vae", "with keys from: repo"),
        ("vae: {repo: a/b, path: .}", "it has repo, path"),
        ("vae: {path: ., revision: main}", "goes with `repo`"),
        ("vae: {path: absent.pt}", "there is no file or folder"),
        ("vae: {repo: a/b, file: ../c}", "inside the repository"),
        (f"vae: {{repo: a/b, sha256: {SHA}}}", "hash of one file"),
        ("vae: {url: 'https://example.org/a'}", "needs `sha256`"),
        (f"vae: {{url: 'http://example.org/a', sha256: {SHA}}}", "https://"),
        ("loras: [{repo: a/b, scale: '0,8'}]", "decimal point"),
        ("loras: [{repo: a/b, scale: nan}]", "finite"),
        ("shard_size: 1,5 GB", "such as 2GB"),
        ("components: []", "must not be empty"),
        ("scheduler: fast", "Choose from: ddim"),
        ("clip_skip: 0", "greater than or equal to 1"),
        ('vae: {path: "C:\\Users\\me"}', "Windows path in single quotes"),
        ('vae: {path: "models\\new"}', "Windows path in single quotes"),
        ("card: !!python/object:os.system {}", "YAML tags"),
        ("card: *nothing", "no earlier anchor"),
        ("card: &loop [*loop]", "no earlier anchor"),
        ("\tclip_skip: 2", "not tabs"),
        ("\N{NO-BREAK SPACE} clip_skip: 2", "no-break space"),
        ("```", "belong to Markdown"),
    ],
)
def test_a_mistake_is_named_on_its_line(refusal, line, cause):
    message = refusal(HEAD + line)
    assert "r.yaml:4: " in message
    assert cause in message


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "name: is required"),
        (HEAD.replace("license: ", "license:\N{NO-BREAK SPACE}"), "no-break space"),
        ("- a list", "must be a mapping"),
        (HEAD + "---\n" + HEAD, "second YAML document"),
        ((HEAD + "card: {text: Café}").encode("cp1252"), "Save the file as UTF-8"),
    ],
)
def test_a_file_that_is_no_recipe(refusal, content, cause):
    assert cause in refusal(content)


@pytest.mark.parametrize("field", ["url", "repo", "path", "revision", "sha256", "file"])
@pytest.mark.parametrize(
    "url", ["'ftp://me:s3cret@host/a'", "'https://me:s3cret@host/a", "https://me:s3cret@[host"]
)
def test_credentials_reach_no_message(refusal, field, url):
    assert "s3cret" not in refusal(f"{HEAD}vae:\n  {field}: {url}\n")


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_each_target_takes_just_its_opsets(load, refusal, target):
    line = HEAD + f"variants: {{a: {{target: {target.name}, opset: OPSET}}}}"
    first, last = target.opsets[0], target.opsets[-1]
    for opset in (first, last):
        assert load(line.replace("OPSET", str(opset))).variants["a"].opset == opset
    for opset in (first - 1, last + 1):
        assert f"{first} to {last}" in refusal(line.replace("OPSET", str(opset)))


def test_matrix_tags(load):
    recipe = load(f"""{HEAD}
matrix:
  - precision: [fp32, fp16]
    target: [cpu, cuda]
    exclude: {{precision: fp16, target: cpu}}
    fp32_io: true
  - {{precision: fp16, target: directml, opset: [14, 15], size: 512, batch: 1}}
  - {{precision: fp16, target: openvino, format: [onnx, openvino]}}
""")
    assert list(recipe.variants) == [
        "fp32-cpu",
        "fp32-cuda",
        "fp16-cuda",
        "fp16-directml-opset14-512x512-batch1",
        "fp16-directml-opset15-512x512-batch1",
        "fp16-openvino",
        "fp16-openvino-ir",
    ]
    assert recipe.variants["fp16-cuda"].fp32_io
    assert recipe.variants["fp16-directml-opset14-512x512-batch1"] == Variant(
        precision="fp16", target="directml", opset=14, size=(512, 512), batch=1
    )


def laughs(levels):
    rows = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, levels)]
    return "\n".join(["a0: &a0 [x]", *rows])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        pytest.param("#" * (document.MAX_BYTES + 1), "larger than 1,000,000 bytes", id="size"),
        pytest.param("[" * 500_000, "more than 20 levels", id="depth"),
        pytest.param("[" * 30 + "]" * 30, "more than 20 levels", id="lesser depth"),
        pytest.param(laughs(15), "with aliases expanded", id="aliases"),
        pytest.param(f"a: &a {'x' * 500_000}\nb: [{'*a,' * 1000}]", "with aliases expanded", id="long text"),
        pytest.param("[" + "1," * 400_000 + "]", "50,000 values", id="values"),
    ],
)
def test_limits(refusal, content, cause):
    assert cause in refusal(content)


def test_a_flood_of_problems_is_cut_short(refusal):
    message = refusal(HEAD + json.dumps({f"k{n}": 1 for n in range(200)})[1:-1].replace(", ", "\n"))
    assert message.endswith("and 150 more")


def test_select_variants(load):
    recipe = load(HEAD + "matrix: {precision: [fp32, fp16], target: [cpu, cuda]}")
    assert select_variants(recipe, []) == list(recipe.variants)
    assert select_variants(recipe, ["FP16-cuda", "fp16-*"]) == ["fp16-cuda", "fp16-cpu"]
    with pytest.raises(RecipeError, match=r"Did you mean fp16-cuda\? Choose from: fp32-cpu"):
        select_variants(recipe, ["fp16-cdua"])


def test_several_recipes_report_together_and_share_no_name(tmp_path):
    for name, text in {"a": HEAD, "b": HEAD, "c": "name: c"}.items():
        (tmp_path / name).write_text(text)
    assert len(load_recipes([tmp_path / "a", tmp_path / "a"])) == 1
    with pytest.raises(
        RecipeError, match=r"(?s)both have the name demo.*license: is required.*does not exist"
    ):
        load_recipes(tmp_path / name for name in "abcd")
