# shellcheck shell=bash
# Builds for other processors and C libraries, with zig as the C compiler and the linker. Scripts
# source it after common.sh.

# What is built for glibc runs on this version and on every later one.
oldest_glibc=2.28
cross=$PWD/target/cross

# Makes Cargo able to build for a Rust target, and writes a CMake toolchain file for it to
# $cross/TARGET/toolchain/toolchain.cmake.
use_target() {
    local target=$1 processor=${1%%-*} zig_target=${1/-unknown/} tool
    local folder=$cross/$target/toolchain name=${target//-/_}
    [[ $target == *-gnu ]] && zig_target+=.$oldest_glibc

    if [[ ! -d $(rustc --print target-libdir --target "$target") ]]; then
        rustup target add "$target" || fail "Cannot add Rust's standard library for $target."
    fi
    install_python_tools scripts/release-requirements.txt target/release-tools
    export PATH=$PWD/target/release-tools/bin:$PATH CARGO_TARGET_DIR=$cross
    # Otherwise Python is started several times for each C file, only to find zig.
    CARGO_ZIGBUILD_ZIG_PATH=$(echo "$PWD"/target/release-tools/lib/*/site-packages/ziglang/zig)
    export CARGO_ZIGBUILD_ZIG_PATH

    # cargo-zigbuild stands before zig, and translates the flags that zig does not know.
    mkdir -p "$folder"
    write_if_changed "$folder/cc" '#!/bin/sh' \
        "exec cargo-zigbuild zig cc -- -fno-sanitize=all -target $zig_target \"\$@\""
    for tool in ar ranlib; do
        write_if_changed "$folder/$tool" '#!/bin/sh' "exec cargo-zigbuild zig $tool -- \"\$@\""
    done
    chmod +x "$folder"/{cc,ar,ranlib}
    # shellcheck disable=SC2016 # CMake expands these.
    write_if_changed "$folder/toolchain.cmake" \
        'set(CMAKE_SYSTEM_NAME Linux)' \
        "set(CMAKE_SYSTEM_PROCESSOR $processor)" \
        'set(CMAKE_C_COMPILER "${CMAKE_CURRENT_LIST_DIR}/cc")' \
        'set(CMAKE_AR "${CMAKE_CURRENT_LIST_DIR}/ar")' \
        'set(CMAKE_RANLIB "${CMAKE_CURRENT_LIST_DIR}/ranlib")'

    # CMake gives Cargo the same values, so that the dependencies are compiled only once.
    export "CC_$name=$folder/cc" "AR_$name=$folder/ar"
    export "CARGO_TARGET_${name^^}_LINKER=$folder/cc"
    if [[ $target == *-musl ]]; then
        # Otherwise Rust builds no shared library for musl.
        export "CARGO_TARGET_${name^^}_RUSTFLAGS=-C target-feature=-crt-static"
    fi
}

# Writes the lines to the file, unless it has them. A newer file would make everything look stale.
write_if_changed() {
    printf '%s\n' "${@:2}" | cmp -s - "$1" || printf '%s\n' "${@:2}" >"$1"
}
