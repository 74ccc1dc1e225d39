"""scripts/install on a machine that lacks things. Every program that would install is a mock."""

import os
import shutil
import subprocess

import pytest
from conftest import ROOT

NEW_CARGO = "echo cargo 1.100.0"
OLD_CARGO = "echo cargo 1.63.0"


class Machine:
    """A copy of the scripts, with a home folder and a PATH of their own."""

    def __init__(self, folder):
        self.folder = folder
        shutil.copytree(ROOT / "scripts", folder / "scripts")
        shutil.copy(ROOT / "Cargo.toml", folder)
        (folder / "bin").mkdir()
        (folder / "log").touch()
        for name in ["bash", "cmp", "cp", "dirname", "env", "mkdir", "sed", "sh", "sort"]:
            (folder / "bin" / name).symlink_to(shutil.which(name))
        self.mock("bin/sudo", '"$@"')
        self.mock("bin/apt-get", "")
        self.mock("new-cargo", NEW_CARGO)
        self.mock("bin/curl", "echo 'mkdir -p .cargo/bin; cp new-cargo .cargo/bin/cargo'")

    def mock(self, path, script):
        program = self.folder / path
        program.parent.mkdir(parents=True, exist_ok=True)
        program.write_text(f'#!/bin/sh\necho "{program.name} $*" >>"$HOME/log"\n{script}\n')
        program.chmod(0o755)

    def install(self, *words, answer=None):
        """With an answer, it runs on a terminal."""
        keyboard, terminal = os.openpty()
        os.write(keyboard, f"{answer}\n".encode())
        done = subprocess.run(
            [self.folder / "scripts/install", *words],
            env={"HOME": str(self.folder), "PATH": str(self.folder / "bin")},
            stdin=subprocess.DEVNULL if answer is None else terminal,
            capture_output=True,
            text=True,
        )
        os.close(keyboard)
        os.close(terminal)
        return done

    def calls(self, start):
        lines = (self.folder / "log").read_text().splitlines()
        return [line for line in lines if line.startswith(start)]

    def packages(self):
        words = " ".join(self.calls("apt-get install -y")).split()[2:]
        return {word for word in words if not word.startswith("-")}


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.mark.parametrize("answer, words", [(None, "--yes"), ("", "Nothing"), ("n", "Nothing")])
def test_nothing_is_installed_unless_the_user_agrees_to_rust(machine, answer, words):
    done = machine.install("demo", answer=answer)
    assert done.returncode == 1 and words in done.stderr
    assert machine.calls(("curl", "apt-get")) == []


@pytest.mark.parametrize("flags, answer", [(["--yes"], None), ([], "y")])
@pytest.mark.parametrize("has_old_rust", [False, True])
def test_rust_is_installed_once_and_found_off_the_path(machine, flags, answer, has_old_rust):
    if has_old_rust:
        machine.mock("bin/cargo", OLD_CARGO)
    assert machine.install("demo", *flags, answer=answer).returncode == 0
    assert machine.install("demo").returncode == 0
    assert len(machine.calls("curl")) == 1


def test_an_old_default_toolchain_stays_the_default(machine):
    machine.mock("bin/cargo", f'if [ "$RUSTUP_TOOLCHAIN" ]; then {NEW_CARGO}; else {OLD_CARGO}; fi')
    machine.mock(
        "bin/rustup", 'case $2 in install) echo "$3-host" >list;; list) sed "" list;; esac'
    )
    assert machine.install("demo", "--yes").returncode == 0
    assert len(machine.calls("rustup toolchain install")) == 1
    assert machine.calls(("curl", "rustup default", "rustup update")) == []


def test_the_demo_and_the_quick_tests_install_only_what_they_need(machine):
    machine.mock("bin/cargo", NEW_CARGO)
    machine.install("demo")
    assert machine.packages() == {"gcc"}
    machine.install("quick")
    assert {"shellcheck", "python3-venv"} <= machine.packages()
    assert not {"chromium", "golang-go", "clang-tidy", "h2o"} & machine.packages()


def test_a_package_that_the_system_lacks_is_named_and_the_others_are_installed(machine):
    machine.mock("bin/cargo", NEW_CARGO)
    machine.mock("bin/apt-get", 'case "$*" in *h2o*) exit 100;; esac')
    assert "offers no h2o" in machine.install().stderr
    assert "wrk" in machine.packages() and "h2o" not in machine.packages()


def test_an_old_python_is_refused_by_its_version(machine):
    machine.mock("bin/cargo", NEW_CARGO)
    machine.mock("bin/python3", '[ "$1" = --version ] && echo Python 3.10.12')
    done = machine.install("quick")
    assert done.returncode == 1 and "3.11 or later, and found Python 3.10.12" in done.stderr
