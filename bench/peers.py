"""Installs the peers into the tools folder, each from its makers' packages or conda-forge."""

import importlib.metadata
import importlib.util
import os
import platform
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path

from bench.workshop import MPI_WHEELS, NATIVE, BenchError, Workshop, compiler, digest, pip, run

VERSIONS = MPI_WHEELS | {
    "ucc": "1.8.0",
    "intelmpi": "2021.18.1",  # the last whose wheel holds the libfabric that it needs
    "oneccl": "2022.2.0",
    "deepspeed": "0.19.8",
}
INTEL_RUNTIME = "intel-cmplr-lib-rt==2026.2.0"
RATTLER = "0.28.0"


def version(peer: str) -> str:
    return f"of PyTorch {torch_version()}" if peer == "gloo" else VERSIONS[peer]


def torch_version() -> str:
    try:
        return importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        raise BenchError(f"{sys.executable} has no torch. Install it.") from None


def ucc_prefix(shop: Workshop) -> Path:
    """UCC is in no wheel. The library py-rattler stands in for a conda program."""

    def install(prefix: Path) -> None:
        rattler = shop.install(
            f"rattler-{RATTLER}", lambda to: pip("--target", to, f"py-rattler=={RATTLER}")
        )
        program = [sys.executable, "-m", "bench.conda_forge"]
        package = f"ucc={VERSIONS['ucc']}"
        run([*program, prefix, shop.tools / "conda", package], {"PYTHONPATH": str(rattler)})

    return shop.install(f"ucc-{VERSIONS['ucc']}", install)


def intel_wheels(*wheels: str) -> Callable[[Path], None]:
    if platform.machine() != "x86_64":
        raise BenchError("Intel publishes it only for x86-64.")
    # Their dependencies name packages that are not on PyPI, where anyone could take the names.
    return lambda prefix: pip("--no-deps", "--only-binary=:all:", "--prefix", prefix, *wheels)


def intel_mpi_prefix(shop: Workshop) -> Path:
    release = VERSIONS["intelmpi"]
    install = intel_wheels(f"impi-rt=={release}", f"impi-devel=={release}")
    return shop.install(f"intelmpi-{release}", install)


def oneccl_prefix(shop: Workshop) -> Path:
    release = VERSIONS["oneccl"]
    unpack = intel_wheels(f"oneccl-cpu=={release}", f"oneccl-cpu-devel=={release}", INTEL_RUNTIME)

    def install(prefix: Path) -> None:
        unpack(prefix)
        # It names a library of the GPU edition, from which it takes only the compiler's runtime.
        (prefix / "lib" / "libccl.so.2").symlink_to("libintlc.so.5")

    return shop.install(f"oneccl-{release}", install)


def deepspeed_libraries(shop: Workshop) -> list[str]:
    """Its allreduce alone, compiled with the options of its own builder, as options to link it."""
    shim = NATIVE / "deepspeed_shim.cpp"
    name = f"deepspeed-{VERSIONS['deepspeed']}"

    def unpack(folder: Path) -> None:
        package = f"deepspeed=={VERSIONS['deepspeed']}"
        # Without an architecture it asks the nvcc of CUDA_HOME, which may not be installed.
        variables = {"DS_ACCELERATOR": "cpu", "TORCH_CUDA_ARCH_LIST": "8.0"}
        pip("--no-deps", "--target", folder, package, variables=variables)

    def build(folder: Path) -> None:
        source = shop.install(name, unpack) / "deepspeed" / "ops" / "csrc" / "cpu" / "comm"
        includes = [source, torch / "include", torch / "include/torch/csrc/api/include"]
        includes.append(Path(sysconfig.get_path("include")))
        command = [*compiler("CXX"), "-std=c++20", "-O2", "-fopenmp", "-w", "-shared", "-fPIC"]
        command += [f"-I{path}" for path in includes]
        command += [str(shim), f"-L{torch}/lib", "-ltorch_cpu", "-lc10", f"-Wl,-rpath,{torch}/lib"]
        run(["nice", *command, "-o", folder / "libdeepspeed_shim.so"], timeout=3600)

    release = torch_version()
    spec = importlib.util.find_spec("torch")
    assert spec and spec.origin
    torch = Path(os.path.realpath(spec.origin)).parent
    key = digest(release, str(torch), shim.read_text())
    library = shop.install(f"{name}-shim-{key}", build) / "libdeepspeed_shim.so"
    # PyTorch's headers refer to Python, though none of it runs.
    folder, static, python = sysconfig.get_config_vars("LIBDIR", "LIBPL", "LDVERSION")
    search = [f"-L{folder}", f"-Wl,-rpath,{folder}", f"-L{static}", "-Wl,--no-as-needed"]
    return [str(library), *search, f"-lpython{python}", "-lm"]
