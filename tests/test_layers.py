"""Imports point one way in every crate, as docs/architecture.md draws them."""

import re
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
CRATES = sorted(
    path.parent for path in ROOT.glob("*/*/Cargo.toml") if (path.parent / "src").is_dir()
)
LIBRARY = ROOT / "crates/nearwire"

# From the top down. A module may import only from later lines.
LAYERS = [
    {"typed"},
    {"tokio", "embed"},
    {"channel", "topic", "service"},
    {"end"},
    {"transport"},
    {"message"},
    {"memory"},
    {"wait"},
    {"address"},
    {"error"},
]
TRANSPORTS = {"shm", "file", "kernel", "remote"}


def code_of(path):
    """A Rust file without its comments and its unit tests."""
    code = re.split(r"^#\[cfg\(test\)\]\nmod \w+ \{", path.read_text(), flags=re.M)[0]
    return re.sub(r"^\s*//.*", "", code, flags=re.M)


def paths_in(code):
    """Every path with `::`, as a list of names. `a::{b, c}` gives two."""
    paths, prefixes, path = [], [], []
    for token in re.findall(r"::\{|::|\w+|\S", code):
        is_name = token.isidentifier()
        if token == "::{":
            prefixes.append(path[1:])
            path = [*path, "::"]
        elif token == "::" and path:
            path.append("::")
        elif is_name and path[-1:] == ["::"]:
            path[-1] = token
        else:
            paths.append([name for name in path[1:] if name != "::"])
            if token == "}" and prefixes:
                prefixes.pop()
            if token == "," and prefixes:
                path = ["", *prefixes[-1], "::"]
            else:
                path = ["", token] if is_name else []
    return [path for path in paths if len(path) > 1]


def imports_of(crate):
    """Pairs of modules, each a tuple of names, of which the first uses the second."""
    files = {}
    for path in (crate / "src").rglob("*.rs"):
        parts = path.relative_to(crate / "src").with_suffix("").parts
        is_root = parts in (("lib",), ("main",))
        files[parts[:-1] if is_root or parts[-1] == "mod" else parts] = path
    imports = set()
    for module, file in files.items():
        for path in paths_in(code_of(file)):
            if path[0] == "crate":
                target = tuple(path[1:])
            elif path[0] == "super":
                ups = path.count("super")
                target = (*module[:-ups], *path[ups:])
            elif path[0] == "self":
                target = (*module, *path[1:])
            elif (*module, path[0]) in files:
                target = (*module, *path)
            else:
                continue
            while target not in files:
                target = target[:-1]
            imports.add((module, target))
    return {(user, used) for user, used in imports if user != used}


def rings_in(imports):
    """One ring for each folder whose files and subfolders import each other in a circle."""
    folders = defaultdict(lambda: defaultdict(set))
    for user, used in imports:
        depth = 0
        while user[: depth + 1] == used[: depth + 1]:
            depth += 1
        folders[user[:depth]][user[: depth + 1]].add(used[: depth + 1])
    rings = []
    for graph in folders.values():
        try:
            TopologicalSorter(graph).prepare()
        except CycleError as error:
            rings.append(
                " uses ".join("::".join(module) or "the root" for module in reversed(error.args[1]))
            )
    return rings


def test_the_check_finds_a_ring_however_its_imports_are_written(tmp_path):
    sources = {
        "lib.rs": "mod a;\nmod b;\npub use a::A;\n// crate::b::B\n",
        "a/mod.rs": "mod x;\nfn f() { x::g() }\n",
        "a/x.rs": "use crate::{b::{self, B}, a::x::Own};\n",
        "b.rs": "fn f() -> super::a::A { std::a::b() }\n",
    }
    for name, code in sources.items():
        (tmp_path / "src" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "src" / name).write_text(code)
    imports = imports_of(tmp_path)
    assert imports == {((), ("a",)), (("a",), ("a", "x")), (("a", "x"), ("b",)), (("b",), ("a",))}
    assert rings_in(imports) in (["a uses b uses a"], ["b uses a uses b"])


@pytest.mark.parametrize("crate", CRATES, ids=lambda crate: crate.name)
def test_no_modules_import_each_other_in_a_ring(crate):
    assert rings_in(imports_of(crate)) == []


def test_the_librarys_root_holds_only_its_layers():
    folders = {layer for line in LAYERS for layer in line} - {"error"}
    assert {path.name for path in (LIBRARY / "src").iterdir()} == {"lib.rs", "error.rs", *folders}


def test_no_layer_of_the_library_imports_from_one_above_or_beside_it():
    height = {(layer,): -index for index, line in enumerate(LAYERS) for layer in line}
    # The root names the public ends, and so stands between them and their adapters.
    height[()] = -1.5
    between = {(user, used) for user, used in imports_of(LIBRARY) if user[:1] != used[:1]}
    assert [(user, used) for user, used in between if height[used[:1]] >= height[user[:1]]] == []


def test_only_open_names_a_transport():
    transports = {("transport", name) for name in TRANSPORTS}
    users = {
        user
        for user, used in imports_of(LIBRARY)
        if used[:2] in transports and user[:2] != used[:2]
    }
    # The root makes `names` public. `embed` lends the command a queue's status, and the broker the
    # rule for who may connect.
    assert users == {("transport", "open"), (), ("embed",)}


def test_only_nearwire_sys_calls_the_c_library():
    call = re.compile(r"\blibc::[a-z_0-9]+\(")
    sources = [
        path
        for crate in CRATES
        if crate.name != "nearwire-sys"
        for path in (crate / "src").rglob("*.rs")
    ]
    assert [str(path.relative_to(ROOT)) for path in sources if call.search(code_of(path))] == []
