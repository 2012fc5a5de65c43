# What builds and checks the packages and the ABI. Sourced by setup.sh.

need_abigail() {
    have abidiff && have abidw && return
    get_packages "libabigail's abidiff and abidw" abigail abigail-tools
    expose abidiff
    expose abidw
}

# need_program PROGRAM DEBIAN_PACKAGE
need_program() {
    have "$1" && return
    get_packages "$1" "^$2\$" "$2"
    expose "$1"
}

need_package_checkers() {
    need_abigail
    need_fuzzer # for its clang
    need_program ccache ccache
    need_program file file
    need_program groff groff-base
    need_pkg_config
}

# Quick to compile, and with the types that abidw reads. Builds that lie two folders below their
# copy of the source share their objects, since the cache then sees the same relative paths.
use_quick_builds() {
    export CC=gcc CFLAGS="-O0 -g" CMAKE_GENERATOR=Ninja CMAKE_C_COMPILER_LAUNCHER=ccache
    export CCACHE_DIR=$PWD/build/ccache CCACHE_BASEDIR=$PWD CCACHE_NOHASHDIR=1
    # Fresh copies of the source would count as still being written, and Python sets a locale.
    export CCACHE_SLOPPINESS=include_file_ctime,include_file_mtime,locale
    export SKBUILD_BUILD_DIR=build/pip SKBUILD_CMAKE_BUILD_TYPE=None
    export CMAKE_ARGS=-DDDP_CUDA_KERNELS=OFF
}

build_quickly() {
    use_quick_builds
    cmake -B build/packages --log-level=WARNING -DCMAKE_BUILD_TYPE=None -DDDP_CUDA_KERNELS=OFF \
        -DCMAKE_INSTALL_LIBDIR=lib
    cmake --build build/packages
}
