# Programs and libraries that PyPI does not have. Sourced by setup.sh.

unpacked=$tools/debian
triplet=$(uname -m)-linux-gnu
unpacked_libraries=$unpacked/usr/lib/$triplet:$unpacked/lib/$triplet
export GTest_ROOT=${GTest_ROOT:-$unpacked/usr}

# ---- Debian packages

# Lists and downloads of its own let apt work without root.
private_apt() {
    mkdir -p "$tools"/apt/{lists,cache/archives}/partial
    apt-get -o Dir::State::Lists="$tools/apt/lists" -o Dir::Cache="$tools/apt/cache" \
        -o Debug::NoLocking=true "$@"
}

# update_lists APT: unless that was done in the last ten minutes.
update_lists() {
    local stamp=$tools/$1.updated
    [[ -n $(find "$stamp" -mmin -10 2>/dev/null) ]] && return
    "$1" update -qq
    mkdir -p "$tools"
    touch "$stamp"
}

# unpack_packages FAMILY PACKAGE...: with those of their dependencies that the system lacks. A
# program looks for its parts under its own prefix, so installed packages whose names match the
# pattern FAMILY are unpacked too.
unpack_packages() {
    local family=$1 downloads=$tools/apt/downloads missing installed file
    shift
    update_lists private_apt
    missing=$(private_apt install --simulate --no-install-recommends "$@" |
        awk '$1 == "Inst" { print $2 }')
    installed=$(dpkg-query --show --showformat '${db:Status-Status} ${Package}\n' |
        awk -v family="$family" '$1 == "installed" && $2 ~ family { print $2 }')
    rm -rf "$downloads"
    mkdir -p "$downloads" "$unpacked"
    # shellcheck disable=SC2086 # one word for each package
    (cd "$downloads" && private_apt download -qq $missing $installed "$@")
    for file in "$downloads"/*.deb; do dpkg-deb --extract "$file" "$unpacked"; done
    rm -rf "$downloads"
}

# get_packages DESCRIPTION FAMILY PACKAGE...
get_packages() {
    local description=$1 family=$2
    shift 2
    have apt-get ||
        fail "this needs $description. Install that with your system's package manager" \
            "(Debian's names are: $*), then run this again."
    step "Getting $description"
    if ((EUID == 0)); then
        update_lists apt-get
        DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@" >/dev/null
    else
        unpack_packages "$family" "$@"
    fi
}

# expose PROGRAM [ARGUMENT...]: puts an unpacked program on the PATH, with what it needs to run away
# from /usr. Nothing else sees the unpacked libraries.
expose() {
    local program=$1 path=$unpacked/usr/bin/$1
    shift
    [[ -e $path ]] || path=$unpacked/bin/$program
    [[ -e $path ]] || path=$unpacked/sbin/$program
    [[ -e $path ]] || return 0
    mkdir -p "$tools/bin"
    {
        echo '#!/usr/bin/env bash'
        printf 'export LD_LIBRARY_PATH=%q${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}\n' \
            "$unpacked_libraries"
        if [[ $program == *.openmpi ]]; then
            printf 'export OPAL_DESTDIR=%q PMIX_MCA_mca_base_component_path=%q\n' \
                "$unpacked" "$unpacked/usr/lib/$triplet/pmix2/lib/pmix"
            printf 'export PATH=$PATH:%q\n' "$unpacked/usr/bin" # it will not start without an ssh
        fi
        printf '%q ' exec "$path" "$@"
        echo '"$@"'
    } >"$tools/bin/$program"
    chmod +x "$tools/bin/$program"
}

# ---- What the scripts ask for

need_c_compiler() {
    have "${CC:-cc}" || have gcc || have clang ||
        fail "found no C compiler. Install gcc or clang, or set CC."
}

need_googletest() {
    have "${CXX:-c++}" || have g++ || have clang++ ||
        fail "found no C++ compiler. Install g++ or clang, or set CXX."
    local probe=$tools/googletest-probe
    rm -rf "$probe"
    mkdir -p "$probe"
    printf '%s\n' 'cmake_minimum_required(VERSION 3.22)' 'project(probe CXX)' \
        'find_package(GTest REQUIRED)' >"$probe/CMakeLists.txt"
    cmake -G Ninja -S "$probe" -B "$probe/build" >/dev/null 2>&1 ||
        get_packages GoogleTest '^googletest$' libgtest-dev
}

need_mpi_launchers() {
    local program
    have mpirun.openmpi && have mpiexec.hydra && return
    get_packages "Open MPI's launcher as mpirun.openmpi and MPICH's as mpiexec.hydra" \
        'openmpi|libpmix' openmpi-bin mpich
    for program in {mpirun,mpiexec}.{openmpi,mpich} mpiexec.hydra; do expose "$program"; done
}

# Its daemons need root. For others, the tests set srun's variables themselves.
need_slurm() {
    ((EUID == 0)) || return 0
    local PATH=$PATH:/usr/sbin:/sbin
    have slurmctld && have slurmd && have srun && have munged && return
    get_packages "Slurm and MUNGE" slurm slurmctld slurmd slurm-client munge
}

has_ucx() {
    "${CC:-cc}" -x c - -l:libucp.so.0 -o /dev/null 2>/dev/null \
        <<<$'#include <ucp/api/ucp.h>\nint main(void) { return 0; }'
}

# The system's UCX, with its headers. An unpacked one gets folders of its own, with what it needs.
need_ucx() {
    local own=$tools/ucx-debian found=$unpacked/usr/lib/$triplet/libucp.so.0
    if [[ ! -d $own ]]; then
        has_ucx && return
        get_packages "UCX 1.13 or later with its headers" '^libucx' libucx0 libucx-dev
        [[ -e $found ]] || return 0
        mkdir -p "$own"/{lib,include}
        ln -s "$unpacked"/usr/include/uc[mpst] "$own/include"
        LD_LIBRARY_PATH=$unpacked_libraries ldd "$found" |
            awk -v folder="$unpacked/" 'index($3, folder) == 1 { print $3 }' |
            xargs -d '\n' ln -s -t "$own/lib" "$found"
    fi
    use_ucx "$own"
}

# use_ucx PREFIX: the tests load this copy, and compile against it.
use_ucx() {
    [[ :${CPATH:-}: == *:$1/include:* ]] && return
    export LD_LIBRARY_PATH=$1/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
    export CPATH=$1/include${CPATH:+:$CPATH}
}

need_iproute() {
    PATH=$PATH:/usr/sbin:/sbin have ip && return
    get_packages "iproute2's ip, which joins network namespaces" '^iproute2$' iproute2
    expose ip
    expose ss
    expose tc
}

need_spin() {
    have spin && return
    get_packages "the model checker spin" '^spin$' spin
    expose spin
}

need_arm64_compilers() {
    have aarch64-linux-gnu-gcc && have aarch64-linux-gnu-g++ && return
    get_packages "the cross compilers aarch64-linux-gnu-gcc and aarch64-linux-gnu-g++" \
        'aarch64-linux-gnu|-arm64-cross$' g++-aarch64-linux-gnu
    expose aarch64-linux-gnu-gcc --sysroot="$unpacked"
    expose aarch64-linux-gnu-g++ --sysroot="$unpacked"
    expose aarch64-linux-gnu-ar
    expose aarch64-linux-gnu-ranlib
}

need_arm64_emulator() {
    have qemu-aarch64 && return
    get_packages "the emulator qemu-aarch64" '^qemu-user$' qemu-user
    expose qemu-aarch64
}

# The packaged GoogleTest is built for this machine, so arm64's is built from the source.
need_arm64_googletest() {
    [[ -d $tools/arm64/lib/cmake/GTest ]] && return
    local source=${GOOGLETEST_SOURCE:-/usr/src/googletest} build=$tools/arm64/build
    [[ -d $source ]] || source=$unpacked/usr/src/googletest
    if [[ ! -d $source ]]; then
        get_packages "GoogleTest's source (GOOGLETEST_SOURCE says where it is)" \
            '^googletest$' googletest
        [[ -d $source ]] || source=/usr/src/googletest
    fi
    step "Building GoogleTest for arm64"
    rm -rf "$build"
    cmake -G Ninja -S "$source" -B "$build" --toolchain "$PWD/cmake/arm64-qemu.cmake" \
        -Wno-deprecated -DCMAKE_INSTALL_PREFIX="$tools/arm64" -DCMAKE_INSTALL_LIBDIR=lib \
        -DBUILD_GMOCK=OFF >/dev/null
    cmake --build "$build" --target install >/dev/null
}
