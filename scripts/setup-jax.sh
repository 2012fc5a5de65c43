# JAX, Flax and Optax, and the release of JAX before that one. Sourced by setup.sh.

previous_jax=$tools/jax-previous

need_jax() { need_extras jax-examples; }

# It borrows the dependencies of the one in .venv.
need_previous_jax() {
    local newest
    newest=$(python -c 'import importlib.metadata as m; print(m.version("jax"))' | cut -d. -f1,2)
    [[ -f $previous_jax/before-$newest ]] && return
    step "Installing the release of JAX before $newest"
    rm -rf "$previous_jax"
    pip_install --quiet --no-compile --no-deps --target "$previous_jax" "jax<$newest" "jaxlib<$newest"
    PYTHONPATH=$previous_jax PYTHONDONTWRITEBYTECODE='' python -c 'import jax.numpy, optax' ||
        fail "the release of JAX in $previous_jax does not start."
    touch "$previous_jax/before-$newest"
}

test_jax() {
    need_extras test
    need_jax
    need_previous_jax
    need_package
    python -m pytest tests/jax "$@"
    PYTHONPATH=$previous_jax python -m pytest tests/jax -m both_jax_releases
}
