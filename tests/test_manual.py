"""The manual's examples run, the guide's programs do as it says, and every link leads somewhere."""

import os
import re
import signal
import subprocess
import sys

import pytest
from conftest import ROOT, examples, run

PAGES = ["README.md", *(f"docs/{page.name}" for page in sorted(ROOT.glob("docs/*.md")))]
# Its programs need each other, so they have tests of their own.
GUIDE = "docs/guide.md"


def each(language):
    found = {
        f"{page} {index}": code
        for page in PAGES
        if page != GUIDE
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


# Python imports this before each of the guide's programs. A worker's "work" then lasts until its
# standard input ends, so a test decides whether a job is finished at once or never. Ctrl-C is
# enabled because a test run that was started in the background ignores it.
SITECUSTOMIZE = """
import signal, sys, time
time.sleep = lambda seconds: sys.stdin.read()
signal.signal(signal.SIGINT, signal.default_int_handler)
"""
BROKER = "nearwire broker --frames shm://broker"


@pytest.fixture
def guide(tmp_path, start):
    """Saves the guide's programs, and gives a function that starts one of its commands."""
    for code in examples(GUIDE, "python"):
        name = code.splitlines()[0].removeprefix("# ")
        (tmp_path / name).write_text(code)
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(SITECUSTOMIZE)
    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site"), "PYTHONWARNINGS": "error"}
    lines = "".join(examples(GUIDE, "sh")).splitlines()
    commands = [line.partition("#")[0].strip() for line in lines]
    programs = {"python": sys.executable, "nearwire": ROOT / "target/debug/nearwire"}

    def start_command(command, stdin=subprocess.DEVNULL, **options):
        assert command in commands
        program, *words = command.split()
        options.update(stdin=stdin, cwd=tmp_path, env=environment)
        return start(programs[program], *words, **options)

    return start_command


def output_of(process):
    output, _ = process.communicate()
    assert process.returncode == 0
    return output


def start_stuck_worker(guide):
    """Starts a worker, and returns when it is in the middle of a job that it does not finish."""
    worker = guide("python worker.py", stdin=subprocess.PIPE)
    assert worker.stdout.readline().startswith("working on ")
    return worker


def results(numbers):
    return [f"{number} squared is {number**2}\n" for number in numbers]


def test_the_guides_programs_have_sound_types(guide, tmp_path):
    run(sys.executable, "-m", "mypy", *tmp_path.glob("*.py"), cwd=ROOT)


def test_the_guides_first_messages_arrive(guide):
    receiver = guide("python receive.py")
    assert output_of(guide("python send.py")) == ""
    assert output_of(receiver) == "hello\nworld\n"


def test_the_guides_producer_gets_every_result_though_a_worker_is_killed(guide):
    guide(BROKER)
    producer = guide("python produce.py")
    start_stuck_worker(guide).kill()
    guide("python worker.py")
    assert output_of(producer) == "".join(results(range(1, 10)))


@pytest.fixture
def in_mid_job(guide):
    """The broker, the dispatcher and a worker that is stuck in the first of the file's jobs."""
    output_of(guide("nearwire send file://jobs.queue 1 2 3 four 5 6"))
    broker = guide(BROKER)
    dispatcher = guide("python dispatch.py", stderr=subprocess.PIPE)
    return broker, dispatcher, start_stuck_worker(guide)


def assert_a_new_worker_finishes_every_job(guide, dispatcher):
    guide("python worker.py")
    assert output_of(guide("nearwire recv file://failed.queue --count 1")) == "four\n"
    expected = results([1, 2, 3, 5, 6])
    assert sorted(dispatcher.stdout.readline() for _ in expected) == expected


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_the_guides_jobs_outlive_a_worker(guide, in_mid_job, ending):
    _, dispatcher, worker = in_mid_job
    worker.send_signal(ending)
    worker.communicate()
    assert_a_new_worker_finishes_every_job(guide, dispatcher)


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_the_guides_jobs_outlive_the_dispatcher(guide, in_mid_job, ending):
    _, dispatcher, worker = in_mid_job
    dispatcher.send_signal(ending)
    dispatcher.communicate()
    worker.kill()
    assert_a_new_worker_finishes_every_job(guide, guide("python dispatch.py"))


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_the_guides_jobs_outlive_the_broker(guide, in_mid_job, ending):
    broker, dispatcher, worker = in_mid_job
    broker.send_signal(ending)
    worker.kill()
    broker.wait()
    _, complaint = dispatcher.communicate()
    assert ("PeerLost" if ending == signal.SIGKILL else "Rejected") in complaint
    guide(BROKER)
    assert_a_new_worker_finishes_every_job(guide, guide("python dispatch.py"))
