"""A pickle read as data. Imports and calls become records of themselves, so nothing in it can run."""

import pickletools
from dataclasses import dataclass, field
from typing import IO, Any


@dataclass(frozen=True)
class Global:
    name: str


@dataclass(eq=False)
class PickledCall:
    """An object that the pickle would make. `items` are those set on it, as on an OrderedDict."""

    function: Any
    arguments: Any
    items: dict[str, Any] = field(default_factory=dict)


@dataclass(eq=False)
class Persistent:
    """A reference to data kept outside the pickle."""

    id: Any


_LONGEST_NAME = 200
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_SEQUENCE_SIZES = {"EMPTY_TUPLE": 0, "EMPTY_LIST": 0, "EMPTY_SET": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


class _Machine:
    """Every sequence and set is a list and only text is a key, so no nested value is ever hashed."""

    def __init__(self, references: list[Persistent]) -> None:
        self.references = references
        self.stack: list[Any] = []
        self.marked: list[list[Any]] = []
        self.memo: dict[int, Any] = {}

    def pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def pop_to_mark(self) -> list[Any]:
        values, self.stack = self.stack, self.marked.pop()
        return values

    def push(self, value: Any) -> None:
        self.stack.append(value)

    def extend(self, values: list[Any]) -> None:
        if isinstance(self.stack[-1], list):
            self.stack[-1].extend(values)

    def set_items(self, values: list[Any]) -> None:
        target = self.stack[-1].items if isinstance(self.stack[-1], PickledCall) else self.stack[-1]
        if isinstance(target, dict):
            pairs = zip(values[::2], values[1::2], strict=True)
            target.update((key, value) for key, value in pairs if isinstance(key, str))

    def step(self, opcode: pickletools.OpcodeInfo, argument: Any) -> None:
        match opcode.name:
            case "PUT" | "BINPUT" | "LONG_BINPUT":
                self.memo[argument] = self.stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                self.push(self.memo[argument])
            case "MEMOIZE":
                self.memo[len(self.memo)] = self.stack[-1]
            case "MARK":
                self.marked.append(self.stack)
                self.stack = []
            case "TUPLE" | "LIST" | "FROZENSET":
                self.push(self.pop_to_mark())
            case "EMPTY_DICT":
                self.push({})
            case "DICT":
                values = self.pop_to_mark()
                self.push({})
                self.set_items(values)
            case "SETITEM":
                self.set_items(self.pop(2))
            case "SETITEMS":
                self.set_items(self.pop_to_mark())
            case "APPEND":
                self.extend(self.pop(1))
            case "APPENDS" | "ADDITEMS":
                self.extend(self.pop_to_mark())
            case "GLOBAL":
                self.push(Global(argument.replace(" ", ".")))
            case "STACK_GLOBAL":
                self.push(Global(".".join(part[:_LONGEST_NAME] for part in self.pop(2))))
            case "REDUCE" | "NEWOBJ":
                self.push(PickledCall(*self.pop(2)))
            case "NEWOBJ_EX":
                self.push(PickledCall(*self.pop(3)[:2]))
            case "INST" | "OBJ":
                self.push(PickledCall(None, self.pop_to_mark()))
            case "BINPERSID":
                self.references.append(Persistent(self.stack.pop()))
                self.push(self.references[-1])
            case "BUILD":
                # An object's attributes count as its items, which is how a ParameterDict holds its tensors.
                state = self.stack.pop()
                if isinstance(state, dict) and "_parameters" in state:
                    self.set_items(["_parameters", state["_parameters"]])
            case "POP":
                self.stack.pop()
            case "POP_MARK":
                self.pop_to_mark()
            case "DUP":
                self.push(self.stack[-1])
            case "PROTO" | "FRAME" | "STOP" | "READONLY_BUFFER":
                pass
            case name if name in _SEQUENCE_SIZES:
                self.push(self.pop(_SEQUENCE_SIZES[name]))
            case name:
                self.push(_CONSTANTS.get(name, argument))


def load(stream: IO[bytes], references: list[Persistent]) -> Any:
    """Read one pickle, adding its references to the list. Raises ValueError if it is malformed."""
    machine = _Machine(references)
    try:
        for opcode, argument, _ in pickletools.genops(stream):
            machine.step(opcode, argument)
        return machine.stack.pop()
    except (LookupError, TypeError, OverflowError) as error:
        raise ValueError("its instructions do not fit together") from error
