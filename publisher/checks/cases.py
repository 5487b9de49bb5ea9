"""What a graph is held against."""

from dataclasses import dataclass

from publisher.arrays import Arrays


@dataclass(frozen=True)
class Case:
    """Inputs, and what the source makes of them. `expected` may name values inside the graph too."""

    label: str
    inputs: Arrays
    expected: Arrays
