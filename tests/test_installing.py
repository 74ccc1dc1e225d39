"""Each way to install gives a first program that runs, outside the checkout."""

import os
import shutil
import sys
import tomllib
from pathlib import Path

import pytest
from conftest import ROOT, examples, run

# Each may build the library from nothing. Optimising takes minutes and changes nothing about
# installing, so it is left out where the installer allows that.
pytestmark = pytest.mark.timeout(900)

CARGO_HOME = Path(os.environ.get("CARGO_HOME", Path.home() / ".cargo"))


@pytest.fixture(autouse=True)
def outside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Nearwire's own crates are built anew from each copy, but their dependencies only once.
    monkeypatch.setenv("CARGO_TARGET_DIR", str(ROOT / "target"))


@pytest.fixture(scope="module", autouse=True)
def command_is_kept():
    """`cargo install` moves this file away, and `cargo package` builds another in its place."""
    command = ROOT / "target/debug/nearwire"
    kept = command.rename(command.with_suffix(".kept"))
    yield
    kept.replace(command)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the checkout as it is now, committed or not."""
    copy = tmp_path_factory.mktemp("repository") / f"nearwire-test-{os.urandom(6).hex()}"
    for name in run("git", "ls-files", "-coz", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name, follow_symlinks=False)
    git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    run(*git, "init", "--initial-branch=main")
    run(*git, "add", ".")
    run(*git, "-c", "commit.gpgsign=false", "commit", "--no-verify", "-m", "A copy")
    yield copy
    for cached in CARGO_HOME.glob(f"git/*/{copy.name}-*"):
        shutil.rmtree(cached)


def first_python_program(*requirement):
    run(sys.executable, "-m", "venv", "venv")
    run("venv/bin/pip", "install", *requirement)
    return run("venv/bin/python", "-c", examples("docs/python.md", "python")[0])


def test_a_wheel_needs_nothing_else():
    assert first_python_program("--no-index", *ROOT.glob("target/wheels/*.whl")) == "hello\n"


def test_pip_installs_from_git(repository, monkeypatch):
    monkeypatch.setenv("MATURIN_PEP517_ARGS", "--profile dev")
    assert first_python_program(f"git+{repository.as_uri()}") == "hello\n"
    [package] = Path("venv").glob("lib/*/site-packages/nearwire")
    assert (package / "py.typed").exists() and (package / "_native.pyi").exists()


def test_both_pyprojects_describe_one_package():
    files = [ROOT / "pyproject.toml", ROOT / "bindings/python/pyproject.toml"]
    outer, inner = (tomllib.loads(file.read_text()) for file in files)
    assert (outer["project"], outer["build-system"]) == (inner["project"], inner["build-system"])


def test_cargo_installs_the_command_from_git(repository, start):
    source = ["--locked", "--git", repository.as_uri(), "nearwire-cli"]
    run("cargo", "install", *source, "--root", ".", "--debug")
    receiver = start("bin/nearwire", "recv", "shm://demo")
    run("bin/nearwire", "send", "shm://demo", "hello")
    assert receiver.communicate()[0] == "hello\n"


def test_a_cargo_project_depends_on_git(repository):
    run("cargo", "init", "--name", "first", "--vcs", "none")
    run("cargo", "add", "nearwire", "--git", repository.as_uri())
    Path("src/main.rs").write_text(examples("docs/rust.md", "rust")[0])
    assert run("cargo", "run") == "hello\n"


def test_cargo_packages_the_published_crates(repository):
    crates = [crate.name for crate in repository.glob("crates/*")]
    # Cargo checks the crates against each other through a registry in its target directory. It
    # would take an earlier run's crates for these, unless that path is new.
    target = repository.with_name(f"{repository.name}-target")
    target.symlink_to(ROOT / "target")
    earlier = set(CARGO_HOME.glob("registry/src/-*"))
    packages = [f"--package={crate}" for crate in crates]
    run("cargo", "package", "--locked", "--target-dir", target, *packages, cwd=repository)
    for unpacked in set(CARGO_HOME.glob("registry/src/-*")) - earlier:
        if any(unpacked.glob("nearwire-wire-*")):
            shutil.rmtree(unpacked)
    for crate in crates:
        [package] = ROOT.glob(f"target/package/{crate}-[0-9]*.crate")
        assert "/LICENSE-MIT\n" in run("tar", "-tf", package)


def first_cmake_program(project, language, *flags):
    if language == "cpp":
        project = project.replace("first C", "first CXX").replace("main.c", "main.cpp")
    Path("CMakeLists.txt").write_text(project)
    Path(f"main.{language}").write_text(examples(f"docs/{language}.md", language)[0])
    # The library's target must raise this.
    run("cmake", "-B", "build", "-DCMAKE_CXX_STANDARD=11", "--no-warn-unused-cli", *flags)
    run("cmake", "--build", "build")
    return run("build/first")


@pytest.mark.parametrize("language", ["c", "cpp"])
@pytest.mark.parametrize("target", ["nearwire", "static"])
def test_a_cmake_project_finds_an_installed_prefix(prefix, language, target):
    project = examples("docs/c.md", "cmake")[0].replace("::nearwire", f"::{target}")
    assert first_cmake_program(project, language, f"-DCMAKE_PREFIX_PATH={prefix}") == "hello\n"
    assert ("[libnearwire.so.0]" in run("readelf", "-d", "build/first")) == (target == "nearwire")


def test_a_cmake_project_fetches_the_repository(repository):
    project, fetch = examples("docs/c.md", "cmake")
    fetch = fetch.replace("URL GIT_TAG", f"{repository.as_uri()} GIT_TAG")
    project = project.replace("find_package(nearwire REQUIRED)", fetch)
    flag = f"-DNEARWIRE_CARGO_TARGET_DIR={ROOT / 'target'}"
    assert first_cmake_program(project, "cpp", flag) == "hello\n"
