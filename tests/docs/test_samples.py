"""The samples in the README and the manual compile or run, as they are printed."""

import re
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

import ferry
from support import BUILD, LIBRARY, PACKAGE, ROOT, cli, pytorch
from support.fs import write_tree
from support.processes import run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
STRICT = ["-Wall", "-Wextra", "-Werror", "-I", ROOT / "include"]


class Sample(NamedTuple):
    page: Path
    line: int
    language: str
    text: str


SAMPLES = [
    Sample(page, block.string.count("\n", 0, block.start(2)) + 1, *block.groups())
    for page in PAGES
    for block in re.finditer(r"^ *```(.*?)\n(.*?)^ *```$", page.read_text(), re.MULTILINE | re.DOTALL)
]


def each(languages, pattern=r"\A.*"):
    """Runs the test on each match in those samples. One that imports PyTorch runs with the engines' tests."""
    cases = [
        pytest.param(text, id=f"{sample.page.name}:{sample.line}", marks=[pytest.mark.engines] * ("torch" in text))
        for sample in SAMPLES
        if sample.language in languages.split()
        for text in re.findall(pattern, sample.text.replace("\\\n", " "), re.MULTILINE | re.DOTALL)
    ]
    assert cases
    return pytest.mark.parametrize("text", cases)


def confined(text, folder):
    """Every remote store and absolute path becomes a place under `folder`, and every cache is small."""
    text = re.sub(r"\b(?!(?:mem|cache|file):)\w+://", "file:///", text)
    text = re.sub(r"""(?<=[\s"'=])/(?=\w)|(?<=://)/""", f"{folder}/", text)
    return re.sub(r"\d+[GT]iB", "32MiB", text)


def test_each_sample_names_its_language():
    checked, shown = {"c", "cpp", "python", "sh", "console"}, {"cmake", "ini", "json", "text", "yaml"}
    assert [sample[:3] for sample in SAMPLES if sample.language not in checked | shown] == []


@pytest.mark.parametrize("language, compiler", [("c", "cc -xc -std=c99"), ("cpp", "c++ -xc++ -std=c++17")])
def test_fragments_compile(tmp_path, language, compiler):
    functions = [
        f'void sample_{at}(void) {{\n#line {sample.line} "{sample.page}"\n{sample.text}}}\n'
        for at, sample in enumerate(SAMPLES)
        if sample.language == language and "int main(" not in sample.text
    ]
    assert functions
    (source := tmp_path / "samples").write_text("".join(functions))
    run(*compiler.split(), *STRICT, "-fsyntax-only", "-include", Path(__file__).with_name("samples.hpp"), source)


def test_fragments_name_real_options():
    first_cells = re.findall(r"^\|(.*?)\|", (ROOT / "docs" / "options.md").read_text(), re.MULTILINE)
    known = set(re.findall(r"`(\w+)`", "".join(first_cells)))
    code = "".join(sample.text for sample in SAMPLES if sample.language in ("c", "cpp"))
    # The settings of an identity are free text.
    named = set(re.findall(r'"(?:tier\.\w+\.)?(\w+)=', re.sub(r"model_identity\(.*", "", code)))
    assert named and named - known == set()


@each("cpp", r"\A.*int main\(.*")
def test_a_program_runs_and_reports_its_errors(tmp_path, text):
    (source := tmp_path / "sample.cpp").write_text(confined(text, tmp_path))
    run("c++", "-std=c++17", *STRICT, source, "-o", tmp_path / "sample", LIBRARY, f"-Wl,-rpath,{LIBRARY.parent}")
    assert run(tmp_path / "sample").stdout
    assert run(tmp_path / "sample", "nonsense://", code=1).stderr.startswith("INVALID: ")


@each("python")
def test_python_runs(tmp_path, text):
    python, path = (pytorch.python(), pytorch.path_with_ferry()) if "torch" in text else (sys.executable, PACKAGE)
    run(python, "-c", confined(text, tmp_path), env={"PYTHONPATH": path})


@each("sh console", r"(?:^|\$\(|\$ )ferry( [^\n)]*)")
def test_a_ferry_command_runs(tmp_path, text):
    write_tree(tmp_path, {"etc/ferry/kv.conf": b"", "bucket/kv/chunk": b"x", "bucket/models/llama/config.json": b"{}"})
    ferry.Kv(f"cache://{tmp_path}/dev/shm/ferry", max_bytes="1MiB").close()
    words = shlex.split(confined(text, tmp_path), comments=True)
    # A command that starts a server is only parsed: an unknown flag before --help is still refused.
    cli.ferry(*([*words[: words.index("--")], "--help"] if "--" in words else words))


@each("sh", r"-config '(\{.*?\})'")
def test_an_engines_settings_open_a_store(tmp_path, text):
    assert "All checks passed" in cli.ferry("doctor", confined(text, tmp_path)).stdout


@each("console", r"^\$ build/(examples/[^$]*)")
def test_an_example_prints_what_is_shown(tmp_path, text):
    command, output = confined(text, tmp_path).split("\n", 1)
    program, *arguments = shlex.split(command)
    assert run(BUILD / program, *arguments).stdout == output


def test_make_targets_exist():
    rules = "".join(path.read_text() for path in [ROOT / "Makefile", *ROOT.glob("tests/*/targets.mk")])
    manual = "".join(page.read_text() for page in [*PAGES, ROOT / "CONTRIBUTING.md"])
    scripts = "".join(sample.text for sample in SAMPLES if sample.language == "sh")
    named = {*re.findall(r"`make ([\w-]+)", manual), *re.findall(r"^make ([\w-]+)", scripts, re.MULTILINE)}
    assert named and named - set(re.findall(r"^([\w-]+):", rules, re.MULTILINE)) == set()
