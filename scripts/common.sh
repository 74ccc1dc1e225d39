# shellcheck shell=bash
# What the scripts share. They source it from the project's root.

# The oldest Rust that builds the project, and the one that is installed where there is none. Later
# releases add lints, so the second is the release that the checks are known to pass with.
oldest_rust=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
tested_rust=1.95.0

fail() {
    printf '%s\n' "$@" >&2
    exit 1
}

has() {
    command -v "$1" >/dev/null
}

# Whether the first version is the second or a later one.
is_at_least() {
    printf '%s\n' "$2" "$1" | sort --check=quiet --version-sort
}

has_rust() {
    local version
    # Without the variable, rustup may download a toolchain that nobody has agreed to.
    version=$(RUSTUP_AUTO_INSTALL=0 cargo --version 2>/dev/null) || return
    read -r _ version _ <<<"$version"
    is_at_least "$version" "$oldest_rust"
}

# Makes `cargo` one that is new enough, or fails. rustup's folder is not on the PATH of the shell
# that installed it, and its default toolchain may be an old one that other projects need.
use_rust() {
    has_rust && return
    PATH=${CARGO_HOME:-$HOME/.cargo}/bin:$PATH
    has_rust && return
    [[ $(rustup toolchain list 2>/dev/null) == *"$tested_rust-"* ]] || return
    export RUSTUP_TOOLCHAIN=$tested_rust
    has_rust
}

# Runs a Cargo command on the build that the tests use. With any other choice of packages, targets
# or features, Cargo would compile the dependencies once more.
test_build() {
    cargo "$1" --profile test --locked --workspace --exclude nearwire-python --all-features "${@:2}"
}

# Prints the name of a Python that is new enough, if there is one.
find_python() {
    local name names=(python3 python3.{11..20})
    [[ ${PYTHON:-} ]] && names=("$PYTHON")
    for name in "${names[@]}"; do
        if "$name" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$name"
            return
        fi
    done
}

# Makes a virtual environment with a list of requirements, unless it has just those.
install_python_tools() {
    local requirements=$1 venv=$2 python
    cmp -s "$requirements" "$venv/requirements.txt" && return
    python=$(find_python)
    [[ $python ]] || fail \
        "This needs Python 3.11 or later, and found $("${PYTHON:-python3}" --version 2>&1)." \
        "Install a later one. If it is not on the PATH, name it in the variable PYTHON."
    "$python" -m venv --clear "$venv"
    "$venv/bin/pip" install -q -r "$requirements"
    cp "$requirements" "$venv/requirements.txt"
}
