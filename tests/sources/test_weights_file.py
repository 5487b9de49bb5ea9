import argparse
import collections
import json
import os
import pickle
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save as safetensors_bytes

from publisher.errors import SourceError
from publisher.sources.formats import inert_pickle
from publisher.sources.formats.tensors import MAX_HEADER_SIZE
from publisher.sources.formats.weights_file import read_weights
from publisher.sources.locations.places import local_place

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
TENSORS = {"a": torch.arange(6.0).reshape(2, 3), "b": torch.ones(4).half(), "c": torch.tensor(2.5)}
FORMATS = ("safetensors", "zip", "deflated", "legacy")


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("weights") / "model"


def write(file, value, kind="zip", protocol=2):
    if kind == "safetensors":
        file.write_bytes(safetensors_bytes({name: t.contiguous().clone() for name, t in value.items()}))
        return file
    with file.open("wb") as handle:
        torch.save(value, handle, pickle_protocol=protocol, _use_new_zipfile_serialization=kind != "legacy")
    if kind == "deflated":
        with zipfile.ZipFile(file) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in members.items():
                archive.writestr(name, data)
    return file


def read(file):
    return {name: tensor.read() for name, tensor in read_weights(local_place(file)).tensors.items()}


def assert_equal(arrays, tensors):
    assert arrays.keys() == tensors.keys()
    for name, array in arrays.items():
        assert array.flags.c_contiguous
        assert array.shape == tensors[name].shape
        assert np.array_equal(array.astype(np.float64), tensors[name].detach().double().numpy())


@st.composite
def views(draw):
    """A tensor that may be permuted, strided and offset within its storage."""
    shape = draw(st.lists(st.integers(0, 3), max_size=4))
    dtype = draw(st.sampled_from([torch.float64, torch.float32, torch.float16, torch.bfloat16]))
    tensor = torch.arange(int(np.prod(shape))).reshape(shape).to(dtype)
    cuts = tuple(slice(draw(st.integers(0, 1)), None, draw(st.integers(1, 2))) for _ in shape)
    return tensor[cuts].permute(draw(st.permutations(range(len(shape)))))


@seeded
@given(
    st.dictionaries(st.text(min_size=1), views(), min_size=1, max_size=3), st.sampled_from(FORMATS), st.data()
)
def test_what_was_saved_is_read(file, tensors, kind, data):
    assert_equal(read(write(file, tensors, kind, data.draw(st.integers(2, 5)))), tensors)


@pytest.mark.parametrize("kind", FORMATS)
@seeded
@given(data=st.data())
def test_a_damaged_file_gives_an_error_or_tensors_of_their_stated_shapes(file, kind, data):
    content = bytearray(write(file, TENSORS, kind).read_bytes())
    for _ in range(data.draw(st.integers(1, 4))):
        at = data.draw(st.integers(0, len(content) - 1))
        content[at : at + data.draw(st.integers(0, 2))] = data.draw(st.binary(max_size=2))
    file.write_bytes(content)
    try:
        for tensor in read_weights(local_place(file)).tensors.values():
            assert tensor.read().shape == tensor.shape
    except SourceError as error:
        assert str(file) in str(error)


@pytest.mark.parametrize("kind", FORMATS)
def test_every_truncation_is_refused_before_any_tensor_is_read(file, kind):
    content = write(file, TENSORS, kind).read_bytes()
    for size in [*range(0, len(content), 7), len(content) - 1]:
        file.write_bytes(content[:size])
        with pytest.raises(SourceError, match="truncated|damaged|empty" if size > 24 else None):
            read_weights(local_place(file))


_JSON = st.recursive(
    st.none() | st.integers(-1, 9) | st.integers() | st.sampled_from(["F32", "I8", "F4"]),
    st.lists,
    max_leaves=4,
)


@seeded
@given(st.fixed_dictionaries({"dtype": _JSON, "shape": _JSON, "data_offsets": _JSON}) | _JSON)
def test_any_header_entry_gives_an_error_or_its_tensor(file, entry):
    header = json.dumps({"a": entry, "__metadata__": entry}).encode()
    file.write_bytes(len(header).to_bytes(8, "little") + header + bytes(16))
    try:
        assert list(read(file)["a"].shape) == entry["shape"]
    except SourceError as error:
        assert str(file) in str(error)


@seeded
@given(st.recursive(st.none() | st.booleans() | st.integers() | st.text(), st.lists), st.integers(1, 5))
def test_plain_pickles_are_read_as_data(file, value, protocol):
    file.write_bytes(pickle.dumps({"key": value}, protocol))
    with file.open("rb") as stream:
        assert inert_pickle.load(stream, []) == {"key": value}


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("kind", ["zip", "legacy"])
def test_a_lightning_checkpoint_loads_and_runs_no_code(file, tmp_path, kind):
    weights = collections.OrderedDict(TENSORS | {"p": torch.nn.Parameter(torch.ones(2))})
    weights._metadata = {"": {"version": 1}}
    checkpoint = {
        "epoch": 6,
        "callbacks": {argparse.Namespace: {"best": torch.tensor(0.1), "score": np.float64(3)}},
        "hyper_parameters": argparse.Namespace(hook=MakesFolder(tmp_path / "ran"), steps={1, 2}),
        "optimizer_states": [{"state": {0: {"exp_avg": torch.ones(3)}}}],
        "state_dict": weights,
    }
    assert_equal(read(write(file, checkpoint, kind)), weights)
    assert not (tmp_path / "ran").exists()


def test_an_empty_state_dict_beside_the_weights_is_passed_over(file):
    assert_equal(read(write(file, TENSORS | {"state_dict": {}})), TENSORS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><title>Sign in</title>", "a web page"),
        (b'{"error": "Unauthorized"}', "JSON text"),
        (b"GGUF\x03\x00\x00\x00", "truncated"),
        (b"\x89PNG\r\n\x1a\n", "not a checkpoint"),
        ((MAX_HEADER_SIZE + 1).to_bytes(8, "little") + b"{}", "past the limit"),
        ((500_000).to_bytes(8, "little") + b'{"a":' * 100_000, "nested past the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_checkpoint_is_named(file, content, message):
    file.write_bytes(content)
    with pytest.raises(SourceError, match=message):
        read(file)


def test_a_pickle_past_the_limit_is_not_unpacked(file):
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data.pkl", b"N" * (MAX_HEADER_SIZE + 1))
    with pytest.raises(SourceError, match="past the limit"):
        read(file)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (torch.nn.Linear(2, 2), "no named tensors"),
        ({"w": torch.ones(4, dtype=torch.int8)}, "is quantized"),
        ({"w": torch.ones(1).expand(10**6, 10**6)}, "more elements than are stored"),
    ],
    ids=["module", "integers", "expanded"],
)
def test_unusable_contents_are_refused(file, value, message):
    with pytest.raises(SourceError, match=message):
        read(write(file, value))
