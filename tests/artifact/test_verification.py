import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from publisher.artifact.checksums import digest_of, entry_of
from publisher.artifact.documents import MAX_DOCUMENT_SIZE, decode, encode, parse_manifest
from publisher.artifact.external_data import external_locations
from publisher.artifact.ledger import Ledger
from publisher.artifact.manifest import FORMAT_VERSION
from publisher.artifact.verification import verify_folder
from publisher.errors import VerificationError
from tests.bundles import graph_reading, make_bundle, save

FORMATS = Path(__file__).with_name("formats")
MANIFEST = make_bundle().manifest
EMPTY = entry_of(b"")


def listing(files):
    return encode(MANIFEST.model_copy(update={"files": files, "digest": digest_of(files)}))


def test_reports_every_difference_at_once(tmp_path):
    out = tmp_path / "out"
    save(make_bundle(), out)
    weights = bytearray((out / "unet/weights.pb").read_bytes())
    weights[-1] ^= 1
    (out / "unet/weights.pb").write_bytes(weights)
    (out / "vae_decoder/weights.pb").write_bytes(b"short")
    (out / "text_encoder/config.json").unlink()
    (out / "README.md").unlink()
    (out / "unet/extra.py").touch()
    (out / "SHA256SUMS").write_text("")

    assert {one.path: one.kind for one in verify_folder(out).differences} == {
        "README.md": "missing",
        "SHA256SUMS": "changed",
        "text_encoder/config.json": "missing",
        "unet/extra.py": "extra",
        "unet/weights.pb": "changed",
        "vae_decoder/weights.pb": "changed",
    }


@pytest.mark.parametrize("marker", ["unet", ""])
def test_a_partial_marker_hides_no_file_from_the_check(tmp_path, marker):
    save(make_bundle(), tmp_path / "out")
    (tmp_path / "out/PARTIAL").write_text(marker)
    (tmp_path / "out/vae_decoder/weights.pb").write_bytes(b"evil")
    assert "vae_decoder/weights.pb" in [one.path for one in verify_folder(tmp_path / "out").differences]


@pytest.mark.parametrize(
    "path",
    [
        "../x",
        "a/../../x",
        "/x",
        "C:/x",
        "a\\b",
        "a//b",
        "",
        "a/",
        ".git/config",
        "nul",
        "a/CON.txt",
        "a.",
        "a\nb",
        "a:b",
    ],
)
def test_refuses_a_path_that_is_not_plain(path):
    with pytest.raises(VerificationError, match="not a plain path"):
        parse_manifest(listing({path: EMPTY}))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (listing({"a": EMPTY, "A": EMPTY}), "name of another file"),
        (listing({"readme.md": EMPTY}), "name of another file"),
        (listing({"a": EMPTY, "a/b": EMPTY}), "both a file and a folder"),
        (listing({"a": EMPTY.model_copy(update={"size": 10**15})}), "over the limit"),
        (listing({"a": EMPTY.model_copy(update={"size": -1})}), "negative size"),
        (listing({"a": EMPTY.model_copy(update={"sha256": "../x"})}), "malformed hash"),
        (listing({f"{n}": EMPTY for n in range(10_001)}), "the limit is 10000"),
        (encode(MANIFEST.model_copy(update={"files": {}})), "digest is not"),
        (b'{"format_version": 2, "files": "of a new kind"}', "format version 2.*Upgrade publisher"),
        (b'{"format_version": 1}', "malformed"),
        (b"[]", "no format version"),
        (b"[" * 100_000, "not valid JSON"),
        (b" " * (MAX_DOCUMENT_SIZE + 1), "larger than the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refuses_a_hostile_manifest(data, cause):
    with pytest.raises(VerificationError, match=cause):
        parse_manifest(data)


@settings(derandomize=True, max_examples=100, database=None, deadline=None)
@given(
    st.sampled_from(sorted(json.loads(encode(MANIFEST)))),
    st.recursive(
        st.none() | st.integers() | st.floats() | st.text(),
        lambda inner: st.dictionaries(st.text(), inner),
        max_leaves=3,
    ),
)
def test_any_value_in_a_manifest_gives_a_clear_error_or_the_same_files(name, value):
    try:
        manifest = parse_manifest(json.dumps(json.loads(encode(MANIFEST)) | {name: value}).encode())
    except VerificationError:
        return
    assert manifest.files == MANIFEST.files


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_every_format_version_still_reads(version):
    manifest = parse_manifest((FORMATS / f"v{version}/manifest.json").read_bytes())
    ledger = decode(Ledger, (FORMATS / f"v{version}/release.json").read_bytes(), "release.json")
    assert (manifest.format_version, manifest.digest) == (version, ledger.release.digest)
    assert manifest.components["vae_decoder"].check.relative_error < 1e-4


def test_external_data_is_found_wherever_onnx_can_hold_a_tensor(tmp_path):
    from onnx import TensorProto, helper

    def tensor(location):
        made = TensorProto(name=location, data_type=1, dims=[1], data_location=TensorProto.EXTERNAL)
        made.external_data.add(key="offset", value="0")
        made.external_data.add(key="location", value=location)
        return made

    def graph(nodes=(), **more):
        return helper.make_graph(nodes, "graph", [], [], **more)

    def sparse(name):
        return helper.make_sparse_tensor(tensor(f"{name} values"), tensor(f"{name} indices"), [1])

    attributes = {
        "a": tensor("attribute"),
        "b": [tensor("list")],
        "c": graph(initializer=[tensor("subgraph")]),
        "d": [graph(initializer=[tensor("subgraphs")])],
        "e": sparse("attribute"),
        "f": 0.5,
    }
    model = helper.make_model(
        graph(
            [helper.make_node("X", [], [], **attributes)],
            initializer=[tensor("plain")],
            sparse_initializer=[sparse("sparse")],
        ),
        functions=[
            helper.make_function("d", "f", [], [], [helper.make_node("X", [], [], a=tensor("function"))], [])
        ],
    )
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    assert external_locations(tmp_path / "model.onnx") == {
        *("plain", "attribute", "list", "subgraph", "subgraphs", "function"),
        *("sparse values", "sparse indices", "attribute values", "attribute indices"),
    }


@pytest.mark.parametrize("data", [b"", b"<html>", graph_reading("weights.pb")[:-3], b"\xff" * 20])
def test_a_file_that_is_no_graph_is_unsafe(tmp_path, data):
    save(make_bundle(contents={"unet/model.onnx": data}), tmp_path / "out")
    assert [one.kind for one in verify_folder(tmp_path / "out").differences] == ["unsafe"]
