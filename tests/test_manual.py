"""The manual's examples in Python, C and C++ run, and its links lead somewhere."""

import re
import sys

import pytest
from conftest import ROOT, examples, run

PAGES = ["README.md", *(f"docs/{page.name}" for page in sorted(ROOT.glob("docs/*.md")))]


def each(language):
    found = {
        f"{page} {index}": code
        for page in PAGES
        for index, code in enumerate(examples(page, language))
    }
    assert found
    return pytest.mark.parametrize("code", found.values(), ids=found)


@each("python")
def test_a_python_example_runs_and_has_sound_types(code, tmp_path):
    (tmp_path / "main.py").write_text(code)
    assert run(sys.executable, "-W", "error", "main.py", cwd=tmp_path) in ("", "hello\n")
    run(sys.executable, "-m", "mypy", tmp_path / "main.py", cwd=ROOT)


def compile_and_run(compiler, source, code, prefix):
    source.write_text(code)
    [package] = prefix.rglob("nearwire.pc")
    flags = run("pkg-config", "--cflags", "--libs", package).split()
    program, strict = source.with_suffix(""), ["-Wall", "-Wextra", "-Werror"]
    run(*compiler, *strict, source, *flags, f"-Wl,-rpath,{package.parents[1]}", "-o", program)
    return run(program)


@each("c")
def test_a_c_example_runs(code, tmp_path, prefix):
    assert compile_and_run(["cc", "-std=c99"], tmp_path / "main.c", code, prefix) == "hello\n"


@each("cpp")
@pytest.mark.parametrize("standard", ["c++17", "c++20"])
def test_a_cpp_example_runs(code, standard, tmp_path, prefix):
    output = compile_and_run(["c++", f"-std={standard}"], tmp_path / "main.cpp", code, prefix)
    assert output in ("", "hello\n")


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        text = ((ROOT / page).parent / path if path else ROOT / page).read_text()
        headings = re.findall(r"^#+ (.*)", text, re.M)
        slugs = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
        assert anchor in ["", *slugs], path
