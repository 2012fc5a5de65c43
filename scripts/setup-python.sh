# The virtual environment and what goes into it. Sourced by setup.sh.

# Prints the first Python that can make a virtual environment and build the extension.
find_python() {
    local python
    for python in ${PYTHON:-python3 python3.14 python3.13 python3.12 python3.11}; do
        "$python" - 2>/dev/null <<'END' && return
import ensurepip, os, sys, sysconfig
assert sys.version_info >= (3, 11)
assert os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h"))
print(sys.executable)
END
    done
    return 1
}

need_venv() {
    [[ -x .venv/bin/python && -x .venv/bin/pip ]] && return
    local python
    python=$(find_python) ||
        fail "found no Python 3.11 or later with its venv module and C headers. Install them" \
            "(Debian: python3-venv python3-dev), or set PYTHON to the interpreter's path."
    step "Making .venv with $python"
    "$python" -m venv .venv
}

# need_extras EXTRA...: what these extras of pyproject.toml require, without libddp itself.
need_extras() {
    need_venv
    python - "$@" >.venv/requirements.txt <<'END'
import sys, tomllib
with open("pyproject.toml", "rb") as file:
    project = tomllib.load(file)["project"]
for requirement in project.get("dependencies", []):
    print(requirement)
for extra in sys.argv[1:]:
    print(*project["optional-dependencies"][extra], sep="\n")
END
    install_wheels --requirement .venv/requirements.txt
}

# The release before the one in .venv. It borrows that one's dependencies, gigabytes of CUDA
# libraries among them, unless it cannot start with those.
need_previous_torch() {
    local folder=$tools/torch-previous newest dependencies
    newest=$(python -c 'import importlib.metadata as m; print(m.version("torch"))' | cut -d. -f1,2)
    [[ -f $folder/before-$newest ]] && return
    step "Installing the release of PyTorch before $newest"
    for dependencies in --no-deps ""; do
        rm -rf "$folder"
        install_wheels --quiet $dependencies --target "$folder" "torch<$newest"
        # This also compiles the small part of it that the tests import.
        PYTHONPATH=$folder python -c \
            'import torch._inductor.compile_fx, torch.distributed.fsdp, torch.distributed.run' &&
            touch "$folder/before-$newest" && return
    done
    fail "the release of PyTorch in $folder does not start."
}

need_cmake() {
    [[ -x .venv/bin/cmake && -x .venv/bin/ninja ]] && return
    need_venv
    install_wheels 'cmake>=3.26' ninja
}

# From its makers' wheel, and outside .venv, where libddp would find it by itself.
current_ucx_wheel=libucx-cu12==1.22.0
current_ucx=$tools/ucx-${current_ucx_wheel#*==}/libucx

need_current_ucx() {
    [[ -e $current_ucx/lib/libucp.so.0 ]] && return
    need_venv
    install_wheels --no-deps --upgrade --target "${current_ucx%/*}" "$current_ucx_wheel"
}

# A first install of PyTorch takes minutes, so pip stays audible, except about what it leaves alone.
# Python compiles the few modules that are used when it first imports them.
unset PYTHONDONTWRITEBYTECODE
pip_install() {
    python -m pip install --no-compile "$@" | sed -u '/^Requirement already satisfied/d' >&2
}

# uv resolves and unpacks in a fraction of pip's time. It does not read pip's settings, so pip
# stays where those say what to install or from where, and takes over if uv fails.
install_wheels() {
    if [[ ! $(python -m pip config list) =~ index|constraint|proxy ]]; then
        [[ -x .venv/bin/uv ]] || pip_install --quiet --only-binary uv 'uv>=0.13' || true
        # It links files from its cache, which must be on the same file system for that.
        .venv/bin/uv pip install --no-config --system-certs --python .venv/bin/python \
            --cache-dir "${UV_CACHE_DIR:-$tools/uv-cache}" "$@" >&2 && return
        step "uv failed, so pip installs these"
    fi
    pip_install "$@"
}

package_fingerprint() {
    find pyproject.toml CMakeLists.txt cmake include src bindings adapters \
        -name __pycache__ -prune -o -type f -print0 | sort -z | xargs -0 sha256sum | sha256sum
}

# Installs the working tree as a user would, unless .venv already holds this very tree.
need_package() {
    need_venv
    local stamp=.venv/libddp.fingerprint fingerprint
    if have nvidia-smi && ! have nvcc; then need_nvcc; fi
    fingerprint="$(package_fingerprint) $(command -v "$CUDA_HOME/bin/nvcc" || true)"
    [[ -x .venv/bin/ddp && -f $stamp && $(<"$stamp") == "$fingerprint" ]] && return
    step "Building libddp and installing it in .venv"
    rm -f "$stamp"
    pip_install --quiet --force-reinstall --no-deps .
    echo "$fingerprint" >"$stamp"
}
