import ml_dtypes
import numpy as np
import pytest

from publisher.checkpoint import StoredTensor
from publisher.template import Weight
from publisher.weights import evaluation
from publisher.weights.evaluation import evaluate
from publisher.weights.int8_grid import in_steps, int8_steps
from publisher.weights.shared_reads import read_once

MATRIX = np.random.default_rng(0).standard_normal((70, 45), np.float32)


@pytest.mark.parametrize("stored", [np.float64, np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("wanted", [np.float32, np.float16])
def test_expressions_give_numpys_bytes(stored, wanted):
    array = (MATRIX * np.logspace(-8, 3, 45)).astype(stored)
    weight = Weight.stored("w", array.shape)
    expression = Weight.concat([weight.rows(3, 40), weight.scale(1 / 128)], axis=0).pad(1, 48).transpose(1, 0)
    parts = [array[3:40].astype(wanted), (array.astype(np.float32) / 128).astype(wanted)]
    result = evaluate(expression, {"w": StoredTensor(array.shape, array.copy)}, np.dtype(wanted))
    assert result.tobytes() == np.pad(np.concatenate(parts), [(0, 0), (0, 3)]).T.tobytes()


def test_int8_weights_cannot_saturate_a_16_bit_sum_of_neighbours():
    steps = int8_steps(MATRIX)
    counts = in_steps(MATRIX, steps)
    pairs = np.abs(counts[:, 1:] + counts[:, :-1])
    assert np.abs(counts).max() <= 127 and 255 * pairs.max() <= np.iinfo(np.int16).max
    assert np.maximum(pairs.max(1), np.abs(counts).max(1)).min() >= 126
    assert (np.abs(counts * steps[:, None] - MATRIX) <= steps[:, None] * 0.501).all()


def test_a_large_tensor_is_never_read_whole(monkeypatch):
    def rows(start, stop):
        assert (stop - start) * MATRIX.shape[1] <= 1000
        return StoredTensor((stop - start, 45), MATRIX[start:stop].copy)

    monkeypatch.setattr(evaluation, "_MOST_READ", 1000)
    weight = Weight.stored("w", MATRIX.shape).scale(2)
    tensors = read_once([weight], {"w": StoredTensor(MATRIX.shape, pytest.fail, rows=rows)})
    result = np.concatenate(list(evaluation.pieces(weight, tensors, np.dtype(np.float16))))
    assert result.tobytes() == (2 * MATRIX).astype(np.float16).tobytes()
