"""Rules of the package's layout that no linter knows."""

import ast
from collections import defaultdict
from pathlib import Path

import publisher
from publisher.families.slots import CONTROLNETS, SLOTS
from publisher.networks.graph_module import GraphModule
from publisher.networks.kinds import all_kinds, kind_of

PACKAGE = Path(publisher.__file__).parent
MODULES = {file.relative_to(PACKAGE): ast.parse(file.read_text("utf-8")) for file in PACKAGE.rglob("*.py")}


def test_no_package_has_logic_in_its_init():
    """The topmost lists the public API."""
    assert [file for file, tree in MODULES.items() if file.name == "__init__.py" and len(tree.body) > 1] == [
        Path("__init__.py")
    ]


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for file, tree in MODULES.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(file)
    assert {name: files for name, files in homes.items() if files[1:]} == {}


def test_no_two_files_share_a_name():
    """A command's file is named after it, and the folders of the networks all have the same files."""
    folders, homes = {kind.folder for kind in all_kinds()}, defaultdict(list)
    for file in MODULES:
        if file.name != "__init__.py" and file.parent.name not in ("cli", *folders):
            homes[file.name].append(file)
    assert {name: files for name, files in homes.items() if files[1:]} == {}


def test_each_network_has_all_its_parts_for_each_role_of_its_slots():
    for slot in (*SLOTS.values(), CONTROLNETS):
        for kind in map(kind_of, slot.classes):
            assert kind.torch_network.calls.keys() == kind.check_inputs.keys() == slot.components.keys(), (
                kind.folder
            )
            assert issubclass(kind.stand_in, GraphModule)
