"""The wheel is whole, declares what it imports, and serves outside the checkout."""

import ast
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.installs import (
    ROOT,
    build_wheel,
    clean_env,
    copy_sources,
    install_with_our_dependencies,
    run,
)
from tests.support.servers import serve

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
REQUIRED = [Requirement(line) for line in PROJECT["dependencies"]]
EXTRAS = {"ray", "redis"}  # each is named after the package that it adds
OPTIONAL = [Requirement(line) for name in EXTRAS for line in PROJECT["optional-dependencies"][name]]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from exactly the files that the Dockerfile copies."""
    folder = tmp_path_factory.mktemp("wheel")
    lines = (ROOT / "deploy" / "Dockerfile").read_text().splitlines()
    for _, *names, target in (line.split() for line in lines if line.startswith("COPY ")):
        assert target in ("/src/", f"/src/{names[0]}")
        copy_sources(names, folder / "src")
    return build_wheel(folder / "src", folder)


def assert_serves(bin_folder, model, cwd):
    flags = ("--served-model-name", "tiny", "--num-gpu-blocks-override", 256)
    with serve(model, *flags, command=[bin_folder / "llmkit"], cwd=cwd, env=clean_env()) as server:
        reply = server.client.chat.completions.create(
            model="tiny",
            messages=[{"role": "user", "content": "Hello"}],
            max_tokens=8,
            temperature=0,
            extra_body={"ignore_eos": True},
        )
    assert reply.usage.completion_tokens == 8
    assert reply.choices[0].message.content


def imported_packages():
    for path in ROOT.glob("llmkit/**/*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield node.module.partition(".")[0]


def test_every_imported_package_is_declared():
    # These are imported only on a GPU, and PyTorch's CUDA build brings the versions that it needs.
    with_torch = {"triton", "cuda"}
    packages = set(imported_packages()) - sys.stdlib_module_names - EXTRAS - with_torch - {"llmkit"}
    distributions = packages_distributions()
    imported = {canonicalize_name(distributions[name][0]) for name in packages}
    assert imported - {canonicalize_name(each.name) for each in REQUIRED} == set()


def test_every_dependency_has_a_lower_bound_that_its_pin_satisfies():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pairs = (line.split("==") for line in lines if not line.startswith("#"))
    pins = {canonicalize_name(name): version for name, version in pairs}
    for requirement in (*REQUIRED, *OPTIONAL):
        assert [each.operator for each in requirement.specifier] == [">="], requirement
        assert pins[canonicalize_name(requirement.name)] in requirement.specifier


def test_the_wheel_is_pure_python_and_holds_every_module(wheel):
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    modules = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("llmkit/**/*.py")}
    assert wheel.name.endswith("-py3-none-any.whl")
    samples = (path for path in ROOT.glob("datasets/**/*") if path.is_file())
    datasets = {f"llmkit/{path.relative_to(ROOT).as_posix()}" for path in samples}
    page = {f"llmkit/bench/report/page.{kind}" for kind in ("html", "js")}
    assert packed == modules | datasets | page | {"llmkit/py.typed"}


def test_installed_from_the_wheel_it_serves(wheel, tiny_model, tmp_path):
    assert_serves(install_with_our_dependencies(wheel, tmp_path), tiny_model, tmp_path)


@pytest.mark.full
def test_installed_from_a_git_url_it_serves(tiny_model, tmp_path):
    # A repository of its own holds the working tree, so that uncommitted changes are tested too.
    source = tmp_path / "source"
    copy_sources(("llmkit", "datasets", "pyproject.toml", "README.md", ".gitignore"), source)
    author = ("-c", "user.name=Test", "-c", "user.email=test@example.com")
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    run("git", *author, "commit", "--no-gpg-sign", "-m", "Snapshot", cwd=source)
    bin_folder = install_with_our_dependencies(f"git+{source.as_uri()}", tmp_path)
    assert_serves(bin_folder, tiny_model, tmp_path)
