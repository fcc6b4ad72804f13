"""Every way for a project to get Ferry."""

import re
import shlex
import sys
import tarfile
from pathlib import Path

import pytest

from support import BUILD, ROOT, USER_ENV, tools
from support.processes import run

CONSUMER = Path(__file__).parent / "consumer"
CMAKE = Path(sys.executable).parent / "cmake"


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """Installed, packed, and unpacked somewhere else. The place where it was installed is gone."""
    folder = tmp_path_factory.mktemp("package")
    archive = run(sys.executable, ROOT / "packaging" / "package.py", BUILD, folder, env=USER_ENV).stdout.strip()
    with tarfile.open(archive) as tar:
        tar.extractall(folder / "moved", filter="data")
    [prefix] = (folder / "moved").iterdir()
    return prefix


def library_in(prefix):
    [library] = prefix.glob("lib*/libferry.so.1")
    return library


def build_and_run(build, *settings):
    run(CMAKE, "-S", CONSUMER, "-B", build, f"-DSOURCE={ROOT}", *settings, env=USER_ENV)
    run(CMAKE, "--build", build, env=USER_ENV, timeout=800)
    assert run(build / "linked").stdout == "NOT_FOUND\n"
    assert "libferry" not in run("readelf", "-d", build / "loaded").stdout


def compile_with_pkg_config(prefix, source, program):
    pkg_config = tools.conda("pkg-config", "pkg-config=0.29.2") / "bin" / "pkg-config"
    libdir = library_in(prefix).parent
    flags = run(pkg_config, "--cflags", "--libs", "ferry", env={"PKG_CONFIG_PATH": libdir / "pkgconfig"}).stdout
    strict = ["-std=c++17", "-Wall", "-Wextra", "-Werror"]
    run("c++", *strict, source, "-o", program, *shlex.split(flags), f"-Wl,-rpath,{libdir}")


def test_find_package_from_a_moved_prefix(prefix, tmp_path):
    build_and_run(tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    assert str(prefix) in run("ldd", tmp_path / "linked").stdout
    assert run(tmp_path / "loaded", library_in(prefix)).stdout.startswith("read back: ")
    assert run(tmp_path / "loaded_cpp", env={"LD_LIBRARY_PATH": library_in(prefix).parent}).stdout == "NOT_FOUND\n"


def test_find_package_from_plain_c(prefix, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text("""
        cmake_minimum_required(VERSION 3.20)
        project(plain C)
        find_package(Ferry REQUIRED)
        add_executable(plain main.c)
        target_link_libraries(plain Ferry::ferry)
    """)
    (tmp_path / "main.c").write_text("#include <ferry.h>\nint main(void) { return ferry_abi_version() >> 16; }\n")
    run(CMAKE, "-S", tmp_path, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    run(CMAKE, "--build", tmp_path / "build")
    assert run(tmp_path / "build" / "plain", code=None).returncode == 1


def test_the_readme_example_builds_with_pkg_config_and_runs(prefix, tmp_path, s3_store):
    code, *_ = re.findall(r"```cpp\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    small_and_private = re.sub(r"\d+GiB", "32MiB", code).replace("cache://", f"cache://{tmp_path}")
    (tmp_path / "readme.cpp").write_text(small_and_private)
    compile_with_pkg_config(prefix, tmp_path / "readme.cpp", tmp_path / "readme")
    assert run(tmp_path / "readme", s3_store.url, env=s3_store.env).stdout == "1 of 2 chunks loaded\n"


def test_the_command_finds_the_library_from_a_moved_prefix_and_through_a_link(prefix, tmp_path):
    (tmp_path / "ferry").symlink_to(prefix / "bin" / "ferry")
    done = run(tmp_path / "ferry", "doctor", tmp_path, env={"LD_DEBUG": "libs"})
    assert "All checks passed" in done.stdout and f"calling init: {prefix}/bin/../lib" in done.stderr
    assert (prefix / "share" / "ferry" / "grafana-dashboard.json").exists()


def test_the_installed_examples_build_on_their_own(prefix, tmp_path):
    run(CMAKE, "-S", prefix / "share/doc/ferry/examples", "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    run(CMAKE, "--build", tmp_path, "--target", "dlopen_host")
    assert run(tmp_path / "dlopen_host", env={"FERRY_LIBRARY": ""}).stdout.startswith("read back: ")


def test_the_installed_manual_has_all_that_it_links_to(prefix):
    pages = (prefix / "share/doc/ferry").rglob("*.md")
    links = [page.parent / link for page in pages for link in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text())]
    assert links and [link for link in links if not link.exists()] == []


def test_the_package_has_the_licences(prefix):
    notices = (prefix / "share" / "doc" / "ferry" / "THIRD-PARTY-LICENSES").read_text()
    for expected in (
        "clap 4.",
        "rusoto_s3 0.48.0",
        "tokio 1.",
        "aws-lc-sys",
        "zeromq-src",
        "GNU LESSER GENERAL PUBLIC LICENSE",
    ):
        assert expected in notices
    assert "cbindgen" not in notices


def test_add_subdirectory(tmp_path):
    target = re.search(r"FERRY_CARGO_TARGET_DIR:PATH=(.*)", (BUILD / "CMakeCache.txt").read_text())[1]
    build_and_run(tmp_path, "-DHOW=add_subdirectory", "-DFERRY_CARGO_PROFILE=dev", f"-DFERRY_CARGO_TARGET_DIR={target}")
    assert not (tmp_path / "ferry" / "examples").exists()


def test_fetch_content_from_a_git_url():
    """Builds the last commit."""
    build, target = ROOT / "build" / "fetched", tools.spare_cargo_target()
    commit = run("git", "-C", ROOT, "rev-parse", "HEAD").stdout.strip()
    settings = [f"-DCOMMIT={commit}", "-DFERRY_CARGO_PROFILE=dev", f"-DFERRY_CARGO_TARGET_DIR={target}"]
    build_and_run(build, "-DHOW=FetchContent", *settings)
