"""CMake has Cargo build for the machine that its own C compiler builds for. Cargo is a mock here,
which builds one C file with the tools that it is given. scripts/release runs the real one."""

import subprocess

import pytest
from conftest import ROOT, run

CARGO = """#!/bin/bash
set -eu
if [[ $1 == -vV ]]; then exec cargo -vV; fi
while (($#)); do
    case $1 in --target) target=$2 ;; --target-dir) folder=$2 ;; esac
    shift
done
name=${target//-/_}
compiler=CC_$name archiver=AR_$name linker=CARGO_TARGET_${name^^}_LINKER
mkdir -p "$folder/$target/release" && cd "$_"
printf '#include <stdio.h>\\nint greet(int unused) { return puts(GREETING); }' >greet.c
"${!compiler}" -fPIC -c greet.c
"${!archiver}" rc libnearwire_c.a greet.o
"${!linker}" -shared greet.o -o libnearwire_c.so
"""


def configure(folder, toolchain):
    (folder / "cargo").write_text(CARGO)
    (folder / "cargo").chmod(0o755)
    (folder / "toolchain.cmake").write_text(toolchain)
    words = ["cmake", "-S", ROOT, "-B", folder / "a build", f"-DNEARWIRE_CARGO={folder}/cargo"]
    words.append(f"-DCMAKE_TOOLCHAIN_FILE={folder}/toolchain.cmake")
    return subprocess.run(words, capture_output=True, text=True)


@pytest.mark.parametrize(
    "compiler, target, c_library", [("musl-gcc", "musl", "libc.so"), ("gcc", "gnu", "libc.so.6")]
)
def test_the_library_is_built_with_a_toolchains_compiler_and_flags(
    tmp_path, compiler, target, c_library
):
    toolchain = f"""
        set(CMAKE_C_COMPILER {compiler})
        set(CMAKE_C_FLAGS_INIT [[-DGREETING='"good day"' -Wextra -Werror]])
        set(CMAKE_SHARED_LINKER_FLAGS_INIT -Wl,-rpath,/from/the/toolchain)
    """
    configured = configure(tmp_path, toolchain)
    assert f"-unknown-linux-{target}\n" in configured.stdout, configured.stderr
    run("cmake", "--build", tmp_path / "a build")
    library = tmp_path / "a build/bindings/c/lib/libnearwire.so"
    needs = run("readelf", "--dynamic", library)
    assert f"[{c_library}]" in needs and "/from/the/toolchain" in needs
    assert b"good day" in library.read_bytes()


@pytest.mark.parametrize(
    "setting, words",
    [
        ("CMAKE_C_FLAGS_INIT -m32", "only on 64-bit Linux"),
        ("CMAKE_SYSTEM_NAME FreeBSD", "only on 64-bit Linux"),
        ("CMAKE_C_FLAGS_INIT -D__UCLIBC__", "-DNEARWIRE_RUST_TARGET=NAME"),
    ],
)
def test_a_toolchain_for_another_kind_of_machine_is_refused(tmp_path, setting, words):
    toolchain = f"set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)\nset({setting})"
    configured = configure(tmp_path, toolchain)
    assert configured.returncode != 0 and words in " ".join(configured.stderr.split())
