# The Rust toolchain, and the data of the Rust example. Sourced by setup.sh.

rust_minor=$(sed -n 's/^rust-version = "1\.\([0-9]*\)"/\1/p' bindings/rust/Cargo.toml)
digits_folder=$tools/digits
have cargo || PATH=$PATH:${CARGO_HOME:-${HOME:-}/.cargo}/bin

need_rust() {
    local minor
    minor=$(cargo --version 2>/dev/null | cut -d. -f2) || minor=0
    ((minor >= rust_minor)) && cargo clippy --version >/dev/null && cargo fmt --version >/dev/null ||
        fail "this needs Rust 1.$rust_minor or later, with clippy and rustfmt. Install it with" \
            "rustup (https://rustup.rs), then run this again."
    have make || fail "this needs make. Install it, then run this again."
}

# In a folder of its own, since other stages may be changing .venv.
need_digits() {
    [[ -e $digits_folder/complete ]] && return
    need_venv
    install_wheels --quiet --no-deps --upgrade --target "$digits_folder" scikit-learn
    touch "$digits_folder/complete"
}

# Has cargo build in build/rust, against the release build's library.
use_rust() {
    export CARGO_TARGET_DIR=$PWD/build/rust DDP_BUILD=$PWD/build/release
    export DDP_LIB_DIR=$DDP_BUILD/lib DDP_DIGITS=$digits_folder/sklearn/datasets/data/digits.csv.gz
    export LD_LIBRARY_PATH=$DDP_LIB_DIR${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
}
