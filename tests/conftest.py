"""What the tests across languages, of the manual and of installing share. See scripts/build."""

import re
import subprocess
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]


@pytest.fixture(autouse=True)
def names(monkeypatch):
    """Every shm name of a test lies in a directory of its own."""
    with tempfile.TemporaryDirectory(prefix="nearwire-") as directory:
        monkeypatch.setenv("NEARWIRE_DIR", directory)
        yield Path(directory)


@pytest.fixture
def start():
    """Starts a program, which is killed after the test."""
    children = []

    def start(*words, **options):
        children.append(subprocess.Popen(words, stdout=subprocess.PIPE, text=True, **options))
        return children[-1]

    yield start
    for child in children:
        with child:
            child.kill()


@pytest.fixture(scope="session")
def prefix(tmp_path_factory):
    """The C library, installed and then moved."""
    place = tmp_path_factory.mktemp("prefix")
    run("cmake", "--install", ROOT / "target/cmake", "--prefix", place / "installed")
    return (place / "installed").rename(place / "moved")


def run(*words, **options):
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def examples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)
