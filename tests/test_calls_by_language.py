"""Every name in the tables of docs/languages.md exists, and every gap there has a reason.

A compiler decides for Rust, C and C++. It gets one line for each name, and the lines that it
refuses are the missing names.
"""

import functools
import inspect
import json
import re
import subprocess

import pytest
from conftest import ROOT, run

import nearwire

LANGUAGES = ["Rust", "C", "C++", "Python"]
INCLUDE = ROOT / "bindings/c/include"


def cells(language):
    """Yields each cell of a column, with the types that its table's first row names."""
    for table in re.findall(r"(?:^\|.*\n)+", (ROOT / "docs/languages.md").read_text(), re.M):
        heading, _rule, *rows = [re.split(r" *\| *", row)[1:-1] for row in table.splitlines()]
        assert heading[1:] == LANGUAGES
        assert all(len(row) == len(heading) for row in rows), table
        column = [row[heading.index(language)] for row in rows]
        types = quoted(column[0]) if rows[0][0] == "**Type**" else []
        for cell in column:
            yield cell, types


def quoted(cell):
    return re.findall(r"`([^`]+)`", cell)


def qualify(language, name, types):
    """Gives the full names that a name in a cell stands for."""
    if language == "C":
        return [name.replace("nw_*", owner) for owner in types] if "*" in name else [name]
    separator = "." if language == "Python" else "::"
    is_module = name in ("tokio", "aio")
    if not types or is_module or separator in name or name[0].isupper() or name.endswith("()"):
        return [name.removesuffix("()")]
    return [owner + separator + name for owner in types]


def names_in(language):
    return {
        full_name
        for cell, types in cells(language)
        for name in quoted(cell)
        for full_name in qualify(language, name, types)
    }


def missing_in_rust(names, directory):
    # After scripts/build this compiles nothing, and only says where the library is.
    command = "source scripts/common.sh; test_build build --bins --examples --message-format=json"
    artifacts = map(json.loads, run("bash", "-c", command, cwd=ROOT).splitlines())
    files = [file for artifact in artifacts for file in artifact.get("filenames", [])]
    [library] = [file for file in files if re.search(r"/libnearwire(-\w+)?\.rlib$", file)]

    def mention(index, name):
        owner, _, member = name.rpartition("::")
        body = f"let _ = <{owner}>::{member};" if owner else f"use nearwire::{name};"
        return f"fn mention_{index}() {{ {body} }}"

    lines = [mention(index, name) for index, name in enumerate(names)]
    lines.append("use {nearwire::*, std::io::{Read, Write}};")
    (directory / "names.rs").write_text("\n".join(lines))
    flags = ["--edition=2024", "--crate-type=lib", "--emit=metadata", "--error-format=short"]
    flags += ["-Awarnings", f"--extern=nearwire={library}", f"-L{ROOT}/target/debug/deps"]
    errors = error_output("rustc", *flags, "--out-dir", directory, directory / "names.rs")
    # These two codes say that a generic function exists, and that its types cannot be inferred.
    return refused(names, r"names\.rs:(\d+):\d+: error(?!\[E028[23]\])", errors)


def missing_in_c(names, directory):
    lines = [f"__typeof__({name})* mention_{index};" for index, name in enumerate(names)]
    return refused_by("cc", "nearwire.h", names, lines, directory / "names.c")


def missing_in_cpp(names, directory):
    def mention(index, name):
        owner, _, member = name.rpartition("::")
        if not owner:
            return f"namespace mention_{index} {{ using nearwire::{name}; }}"
        owner = f"nearwire::{owner}"
        return f"struct Mention{index} : {owner} {{ using {owner}::{member}; }};"

    lines = [mention(index, name) for index, name in enumerate(names)]
    return refused_by("c++", "nearwire.hpp", names, lines, directory / "names.cpp", "-std=c++17")


def refused_by(compiler, header, names, lines, source, *flags):
    source.write_text("\n".join(lines))
    errors = error_output(compiler, *flags, "-fsyntax-only", "-include", INCLUDE / header, source)
    return refused(names, rf"{source.name}:(\d+):\d+: error", errors)


def error_output(*command):
    return subprocess.run(command, cwd=ROOT, stderr=subprocess.PIPE, text=True).stderr


def refused(names, pattern, errors):
    return {names[int(line) - 1] for line in re.findall(pattern, errors)}


def missing_in_python(names, _directory):
    def exists(name):
        path, keyword = re.fullmatch(r"([\w.]+)(?:\((\w+)=\))?", name).groups()
        try:
            found = functools.reduce(getattr, path.split("."), nearwire)
        except AttributeError:
            return False
        return keyword is None or keyword in inspect.signature(found).parameters

    return {name for name in names if not exists(name)}


@pytest.mark.parametrize(
    ("language", "missing", "invented"),
    [
        ("Rust", missing_in_rust, "Sender::invented"),
        ("C", missing_in_c, "nw_invented"),
        ("C++", missing_in_cpp, "Sender::invented"),
        ("Python", missing_in_python, "Sender.send(invented=)"),
    ],
    ids=LANGUAGES,
)
def test_every_name_exists(language, missing, invented, tmp_path):
    # The invented name proves that the check ran, and can fail.
    assert missing([*sorted(names_in(language)), invented], tmp_path) == {invented}


@pytest.mark.parametrize("language", LANGUAGES)
def test_every_cell_starts_with_a_name_or_gives_a_reason(language):
    assert [cell for cell, _ in cells(language) if not re.match(r"`|None: \S+ \S+", cell)] == []


def test_every_c_function_is_in_a_table():
    functions = set(re.findall(r"\b(nw_\w+)\(", (INCLUDE / "nearwire.h").read_text()))
    assert {name for name in functions - names_in("C") if not name.endswith("_free")} == set()
