"""Groups of named arrays in a form that a memo can hold."""

import io
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from publisher.arrays import Arrays
from publisher.template import Frozen


class StoredArrays(Frozen):
    """`data` is an .npz file."""

    data: bytes

    @classmethod
    def of(cls, groups: Mapping[str, Arrays]) -> Self:
        file = io.BytesIO()
        flat: dict[str, Any] = {
            f"{group}/{name}": array for group, each in groups.items() for name, array in each.items()
        }
        np.savez(file, **flat)
        return cls(data=file.getvalue())

    def groups(self) -> dict[str, Arrays]:
        groups: dict[str, Arrays] = {}
        for path, array in np.load(io.BytesIO(self.data)).items():
            group, _, name = path.partition("/")
            groups.setdefault(group, {})[name] = array
        return groups
