"""The types of numpy data that the packages hand to each other."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
# A graph's inputs or outputs, by name.
Arrays = dict[str, Array]
