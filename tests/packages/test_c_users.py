"""Each way in which a C or C++ program gets libddp."""

import re
import shutil

import pytest
from doc_blocks import block_with, blocks_in
from source_tree import HEADER, ROOT, code_of

VERSION = ".".join(re.findall(r"DDP_VERSION_[A-Z]+ = (\d+)", HEADER.read_text()))
CPP_PROGRAM = r"""
#include <cstdio>
#include <ddp_abi.h>
int main() {
    ddp_comm *comm = nullptr;
    int32_t count = 1;
    if (ddp_comm_create(nullptr, &comm)) return 1;
    if (ddp_allreduce(comm, &count, &count, 1, DDP_INT32, DDP_SUM, nullptr, nullptr)) return 1;
    std::puts(count == 2 ? "passed" : "wrong");
    return ddp_comm_destroy(comm);
}
"""


def write_project(folder, language, text):
    start = f"cmake_minimum_required(VERSION 3.22)\nproject(user {language})\n"
    (folder / "CMakeLists.txt").write_text(start + text)


def test_pkg_config(run, prefix, check_with_pkg_config):
    check_with_pkg_config(prefix)
    version = run("pkg-config", "--modversion", "ddp", PKG_CONFIG_PATH=prefix / "lib/pkgconfig")
    assert version.strip() == VERSION


def test_the_pages_commands_with_pkg_config(run, prefix, client, check_client, tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    (home / ".local").symlink_to(prefix)
    shutil.copy(client, tmp_path / "train.c")
    (tmp_path / "example.c").write_text("".join(blocks_in("docs/c-api.md", "c")))
    pages = [block_with(page, "pkg-config") for page in ("docs/installing.md", "docs/c-api.md")]
    commands = "".join(["PATH=~/.local/bin:$PATH\n", *pages])
    assert run("bash", "-ec", commands, cwd=tmp_path, HOME=home).count("of 64 samples\n") == 2
    check_client(prefix / "bin" / "ddp", tmp_path / "a.out")


def test_find_package_from_cpp(run, prefix, check_client, tmp_path):
    (tmp_path / "main.cpp").write_text(CPP_PROGRAM)
    text = f"""
        find_package(ddp 1.999 QUIET)
        if(ddp_FOUND)
          message(FATAL_ERROR "A library that is too old was accepted.")
        endif()
        add_executable(train main.cpp)
        {block_with("docs/installing.md", "find_package")}
        add_executable(static main.cpp)
        target_link_libraries(static PRIVATE ddp::static)
        add_custom_target(version ALL COMMAND ddp::cli --version)
    """
    write_project(tmp_path, "CXX", text)
    run("cmake", "-B", "build", f"-DCMAKE_PREFIX_PATH={prefix}", cwd=tmp_path)
    assert f"ddp {VERSION}" in run("cmake", "--build", "build", cwd=tmp_path)
    for kind in ("train", "static"):
        program = tmp_path / "build" / kind
        check_client(prefix / "bin" / "ddp", program)
        assert ("[libddp.so.1]" in run("readelf", "--dynamic", program)) == (kind == "train")


def test_the_static_library_shows_only_the_headers_functions(run, prefix):
    listed = run("nm", "--extern-only", "--defined-only", prefix / "lib" / "libddp.a")
    names = {line.split()[2] for line in listed.splitlines() if len(line.split()) == 3}
    assert names == set(re.findall(r"\b(ddp_\w+)\s*\((?!\*)", code_of(HEADER)))


@pytest.mark.timeout(900)
def test_fetch_content(run, git_url, client, check_client, tmp_path):
    text = block_with("docs/installing.md", "FetchContent").replace("file://CLONE", git_url)
    write_project(tmp_path, "C", f"add_executable(train client.c)\n{text}")
    run("cmake", "-B", "first", "-DDDP_CUDA_KERNELS=OFF", cwd=tmp_path)
    # Two folders below the fetched source, the build finds its objects in the compiler cache.
    source = tmp_path / "first" / "_deps" / "ddp-src"
    build = source / "build" / "user"
    fetched = f"-DFETCHCONTENT_SOURCE_DIR_DDP={source}"
    run("cmake", "-B", build, "-DDDP_CUDA_KERNELS=OFF", fetched, cwd=tmp_path)
    run("cmake", "--build", build)
    check_client(build / "_deps" / "ddp-build" / "bin" / "ddp", build / "train")
    assert not (build / "CPackConfig.cmake").exists()


def test_dlopen_alone(run, prefix, tmp_path):
    program = tmp_path / "program"
    source = ROOT / "examples" / "load_at_run_time.c"
    run("gcc", "-Wall", "-Werror", "-I", prefix / "include", source, "-ldl", "-o", program)
    assert "libddp" not in run("readelf", "--dynamic", program)
    output = run(prefix / "bin/ddp", "run", "-n", "2", program, LD_LIBRARY_PATH=prefix / "lib")
    assert output.count(f"libddp {VERSION}: sum 3\n") == 2

    (tmp_path / "old.c").write_text("int ddp_version(void) { return 9000; }")
    run("gcc", "-shared", "old.c", "-o", "libddp.so.1", cwd=tmp_path)
    assert "Found libddp 0.9, but need 1." in run(program, LD_LIBRARY_PATH=tmp_path, fails=True)


def pack(run, build, generator, folder):
    run("cpack", "--config", build / "CPackConfig.cmake", "-G", generator, "-B", folder)


def test_the_tarball(run, build, check_with_pkg_config, tmp_path):
    pack(run, build, "TGZ", tmp_path)
    (tarball,) = tmp_path.glob(f"libddp-{VERSION}-linux-*.tar.gz")
    run("tar", "-xf", tarball, cwd=tmp_path)
    check_with_pkg_config(tmp_path / tarball.name.removesuffix(".tar.gz"))


@pytest.mark.skipif(not shutil.which("dpkg"), reason="only a system with dpkg makes a .deb")
def test_the_deb(run, build, check_with_pkg_config, tmp_path):
    pack(run, build, "DEB", tmp_path)
    (deb,) = tmp_path.glob(f"libddp_{VERSION}_*.deb")
    assert re.fullmatch(r"libc6 \(>= [\d.]+\)\n", run("dpkg-deb", "--field", deb, "Depends"))
    run("dpkg-deb", "--raw-extract", deb, tmp_path / "root")
    assert any("ldconfig" in each.read_text() for each in (tmp_path / "root" / "DEBIAN").iterdir())
    assert (tmp_path / "root" / "usr" / "share" / "man" / "man1" / "ddp.1").exists()
    check_with_pkg_config(tmp_path / "root" / "usr")


def test_the_manual_page_has_every_command_and_option(run, prefix):
    page, ddp = prefix / "share" / "man" / "man1" / "ddp.1", prefix / "bin" / "ddp"
    assert run("groff", "-man", "-Tutf8", "-ww", "-z", page) == ""
    text = page.read_text().replace("\\-", "-")
    helps = run(ddp, "--help")
    commands = re.findall(r"^  (\w+)  ", helps, re.MULTILINE)
    assert "run" in commands
    for command in commands:
        assert f".SH DDP {command.upper()}" in text
        helps += run(ddp, command, "--help")
    assert set(re.findall(r"--\w[\w-]*", text)) == set(re.findall(r"--\w[\w-]*", helps))
