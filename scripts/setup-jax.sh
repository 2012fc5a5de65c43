# The release of JAX before the one in .venv. Sourced by setup.sh.

previous_jax=$tools/jax-previous

# It borrows the newer one's dependencies.
need_previous_jax() {
    local newest
    newest=$(python -c 'import importlib.metadata as m; print(m.version("jax"))' | cut -d. -f1,2)
    [[ -f $previous_jax/before-$newest ]] && return
    step "Installing the release of JAX before $newest"
    rm -rf "$previous_jax"
    install_wheels --quiet --no-deps --target "$previous_jax" "jax<$newest" "jaxlib<$newest"
    PYTHONPATH=$previous_jax python -c 'import jax.numpy, optax' ||
        fail "the release of JAX in $previous_jax does not start."
    touch "$previous_jax/before-$newest"
}
