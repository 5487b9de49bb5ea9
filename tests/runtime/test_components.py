import numpy as np
import pytest

from publisher.artifact.manifest import Port
from publisher.runtime.graph_runner import GraphRunner


@pytest.mark.parametrize(
    ("batch", "steps", "count", "shapes"),
    [
        ("batch_size", "steps", 3, [(3, 1)]),
        (2, 1, 1, [(2, 1)]),
        (2, 1, 5, [(2, 1)] * 3),
        (4, 4, 6, [(4, 4)] * 2),
    ],
)
def test_calls_are_split_and_padded_to_a_fixed_batch(batch, steps, count, shapes):
    seen = []

    def graph(inputs):
        assert (inputs["x"].dtype, inputs["t"].dtype) == (np.float16, np.float32)
        seen.append((len(inputs["x"]), len(inputs["t"])))
        return {"y": inputs["x"] + inputs["t"][:, None]}

    ports = [
        Port(name="x", dtype="float16", shape=(batch, 2)),
        Port(name="t", dtype="float32", shape=(steps,)),
    ]
    x = np.arange(count * 2, dtype=np.float32).reshape(count, 2)
    outputs = GraphRunner("unet", ports, lambda: graph)({"x": x, "t": np.array([100])})
    np.testing.assert_array_equal(outputs["y"], x + 100)
    assert seen == shapes
