# Go, and an installed libddp for it to build against. Sourced by setup.sh.

go_folder=$PWD/build/go
# Where Go's own instructions put it.
have go || PATH=$PATH:/usr/local/go/bin

need_pkg_config() {
    have pkg-config && return
    get_packages pkg-config 'pkgconf' pkgconf
    expose pkgconf
    expose pkg-config
}

# A Go that is older than go.mod asks for may fetch a newer one by itself.
need_go() {
    go list -C bindings/go -m >/dev/null ||
        fail "this needs Go $(sed -n 's/^go //p' bindings/go/go.mod) or later on the PATH." \
            "Install it from https://go.dev/dl, then run this again."
}

# install_for_go BUILD_FOLDER
install_for_go() { cmake --install "$1" --prefix "$go_folder/prefix" >/dev/null; }

use_installed_library() {
    local libraries
    libraries=$(dirname "$(find "$go_folder/prefix" -name libddp.so)")
    export PKG_CONFIG_PATH=$libraries/pkgconfig PATH=$go_folder/prefix/bin:$PATH CGO_ENABLED=1
    export LD_LIBRARY_PATH=$libraries${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
    # Go's cache does not notice by itself that an installed header has changed.
    export CGO_CPPFLAGS=-DDDP_HEADER_SUM=$(cksum <include/ddp_abi.h | cut -d ' ' -f 1)
    export GOFLAGS=-buildvcs=false
}

# Everything is built in this one way, so that Go compiles its standard library only once.
use_checked_go() {
    use_installed_library
    export GOEXPERIMENT=cgocheck2 GOFLAGS="$GOFLAGS -race"
}
