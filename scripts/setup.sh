# Set-up that the scripts share; source it. Everything goes under .venv, .tools and build, except
# that root gets Debian packages installed. Each step skips what is already there.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

tools=$PWD/.tools
export PATH="$PWD/.venv/bin:$tools/bin:$PATH"
export PIP_DISABLE_PIP_VERSION_CHECK=1

step() { printf '==> [%d:%02d] %s\n' $((SECONDS / 60)) $((SECONDS % 60)) "$*" >&2; }
have() { command -v "$1" >/dev/null; }
is_arm64() { [[ $(uname -m) == aarch64 ]]; }

fail() {
    echo "$0: $*" >&2
    exit 1
}

source scripts/setup-python.sh
source scripts/setup-system.sh
source scripts/setup-packages.sh
source scripts/setup-fuzz.sh
source scripts/setup-go.sh
source scripts/setup-cuda.sh
source scripts/setup-rust.sh
source scripts/setup-jax.sh

need_linters() {
    # mypy reads the types of the packages that the source imports.
    need_extras lint test examples frameworks trainer ray jax-examples
    need_cmake
    need_googletest
    need_nvcc
    need_ucx
    is_arm64 || need_arm64_compilers
}
