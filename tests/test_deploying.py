"""The files on the page "Deploying" work. The tests stand in for systemd's and Docker's daemons."""

import json
import os
import re
import shlex
import socket
import subprocess
import time
from pathlib import Path

import pytest
from conftest import ROOT, run

PAGE = (ROOT / "docs/deploying.md").read_text()
FILES = dict(re.findall(r"^```\w+\n# (\S+)\n(.*?)^```", PAGE, re.S | re.M))
NEARWIRE = str(ROOT / "target/debug/nearwire")
UNITS = "/etc/systemd/system"
# A loopback address of this process's own, on which the page's ports are free.
HOST = "127.{}.{}.{}".format(*(os.getpid() + (50 << 16)).to_bytes(3))


@pytest.fixture
def machine(tmp_path, names):
    """A folder with the page's files, whose paths and addresses are changed to the test's own."""
    for path, text in FILES.items():
        text = re.sub(r"(/etc/nearwire|/var/log|/srv)/", rf"{tmp_path}\1/", text)
        text = text.replace("/usr/local/bin/nearwire", NEARWIRE).replace(
            "/run/nearwire", str(names)
        )
        text = text.replace("127.0.0.1", HOST).replace("Stream=80\n", f"Stream={HOST}:8080\n")
        file = tmp_path / path.lstrip("/")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    (tmp_path / "var/log/nearwire").mkdir(parents=True)
    (tmp_path / "srv/www").mkdir(parents=True)
    return tmp_path


@pytest.fixture
def as_root():
    if os.geteuid() != 0:
        (pytest.fail if "CI" in os.environ else pytest.skip)("this test needs root")


def settings(machine, unit, key):
    return re.findall(rf"^{key}=(.*)", Path(f"{machine}{UNITS}/{unit}").read_text(), re.M)


class Service:
    """A server that is started with its unit's sockets, and has said that it is ready."""

    def __init__(self, machine, start, name, notices):
        self.notices = notices
        [command] = settings(machine, f"{name}.service", "ExecStart")
        [self.reload_command] = settings(machine, f"{name}.service", "ExecReload")
        addresses = settings(machine, f"{name}.socket", "ListenStream")
        options = [f"--listen={address}" for address in addresses]
        options += ["--setenv=NEARWIRE_DIR", f"--setenv=NOTIFY_SOCKET={notices.getsockname()}"]
        self.process = start("systemd-socket-activate", *options, *shlex.split(command))
        # The first connection starts the server.
        until(lambda: can_connect(addresses[-1]))
        self.expect("READY=1")

    def expect(self, notice):
        assert notice in self.notices.recv(4096).decode().split()

    def reload(self):
        run(*self.reload_command.replace("$MAINPID", str(self.process.pid)).split())
        self.expect("RELOADING=1")
        self.expect("READY=1")

    def stop(self):
        self.process.terminate()
        self.expect("STOPPING=1")
        assert self.process.wait() == 0


@pytest.fixture
def service(machine, start, names):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notices:
        notices.bind(str(names / "notices"))
        notices.settimeout(60)
        yield lambda name: Service(machine, start, name, notices)


def until(is_so):
    while not is_so():
        time.sleep(0.01)


def can_connect(address):
    host, port = address.split(":")
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0


def get(port, path):
    return run("curl", "--silent", "--fail", "--noproxy", "*", f"http://{HOST}:{port}{path}")


def test_systemd_finds_no_fault_in_the_units(machine):
    units = sorted(Path(f"{machine}{UNITS}").iterdir())
    checked = subprocess.run(["systemd-analyze", "verify", *units], capture_output=True, text=True)
    assert len(units) == 5 and checked.returncode == 0
    assert "nearwire" not in checked.stdout + checked.stderr


def test_the_broker_serves_its_worker_through_a_reload_and_has_the_metrics(machine, service, start):
    broker = service("nearwire-broker")
    start(*shlex.split(settings(machine, "nearwire-shout@.service", "ExecStart")[0]))
    call = [NEARWIRE, "call", f"tcp://{HOST}:4223?queue=shout", "hello", "--timeout", "1min"]
    assert run(*call) == "HELLO\n"
    broker.reload()
    assert run(*call) == "HELLO\n"
    metrics = get(8222, "/metrics")
    assert 'nearwire_queue_workers{queue="shout"} 1\n' in metrics
    assert set(re.findall(r"nearwire_\w+", PAGE)) <= set(re.findall(r"nearwire_\w+", metrics))
    assert get(8222, "/healthz") == "ok\n"
    broker.stop()


def test_the_file_server_reloads_and_its_log_rotates(machine, service, as_root):
    (machine / "srv/www/first").write_text("one")
    server = service("nearwire-serve")
    log = machine / "var/log/nearwire/access.log"
    assert get(8080, "/first") == "one"
    until(lambda: "/first" in log.read_text())

    rotation = machine / "etc/logrotate.d/nearwire"
    text = rotation.read_text().replace("su nearwire nearwire", "su root root")
    rotation.write_text(re.sub(r"systemctl .*=(\w+) .*", rf"kill -\1 {server.process.pid}", text))
    rotation.chmod(0o644)
    run("/usr/sbin/logrotate", "--force", "--state", machine / "state", rotation)
    until(log.exists)

    config = machine / "etc/nearwire/serve.toml"
    config.write_text(config.read_text() + 'index = ["first"]\n')
    server.reload()
    assert get(8080, "/?second") == "one"
    server.stop()
    assert "second" in log.read_text() and "second" not in Path(f"{log}.1").read_text()


def test_the_groups_members_share_names_and_others_cannot(machine, names, start, as_root):
    Path(f"{machine}/etc/tmpfiles.d/nearwire.conf").write_text(
        FILES["/etc/tmpfiles.d/nearwire.conf"]
    )
    run("systemd-sysusers", f"--root={machine}")
    run("systemd-tmpfiles", f"--root={machine}", "--create")
    # Other users cannot enter the test's own folder, so its directory of names is made the same.
    made = (machine / "run/nearwire").stat()
    os.chown(names, made.st_uid, made.st_gid)
    names.chmod(made.st_mode)

    with open(NEARWIRE) as program:

        def start_as(user, groups, *words):
            ids = {"user": user, "group": user, "extra_groups": groups}
            path = f"/proc/self/fd/{program.fileno()}"
            return start(path, *words, **ids, pass_fds=[program.fileno()], stderr=subprocess.STDOUT)

        receiver = start_as(61001, [made.st_gid], "recv", "shm://jobs")
        assert "ermission" in start_as(61003, [], "send", "shm://jobs", "no").communicate()[0]
        start_as(61002, [made.st_gid], "send", "shm://jobs?connect_timeout=1min", "hello")
        assert receiver.communicate()[0] == "hello\n"


def test_two_containers_share_names_through_a_directory_alone(start, as_root):
    server, client = map(json.loads, re.findall(r"command: (.*)", FILES["compose.yaml"]))
    namespaces = ["--pid", "--mount-proc", "--net", "--ipc", "--uts", "--kill-child"]
    own_shm = 'mount -t tmpfs -o size=4k tmpfs /dev/shm && exec "$@"'
    container = ["unshare", *namespaces, "sh", "-c", own_shm, "sh", NEARWIRE]
    start(*container, *server)
    assert run(*container, *client) == "hello\n"
