import ast
import configparser
import importlib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import tfflow

ROOT = Path(__file__).parents[1]
MODULE_PATHS = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("tfflow", "data_prep")
    for path in (ROOT / package).rglob("*.py")
    if path.name != "__main__.py"
}


def read_build_libraries():
    """Returns the source paths and the deps of each of BUILD's py_library targets, by name."""
    libraries = {}

    def expand_glob(patterns, **_):
        return [str(path.relative_to(ROOT)) for pattern in patterns for path in ROOT.glob(pattern)]

    def record_library(name, srcs, deps=(), **_):
        libraries[name] = ({ROOT / source for source in srcs}, {dependency.lstrip(":") for dependency in deps})

    def ignore_rule(*_, **__):
        pass

    rules = dict.fromkeys(("load", "package", "py_binary", "py_test"), ignore_rule)
    exec((ROOT / "BUILD").read_text("utf-8"), rules | {"glob": expand_glob, "py_library": record_library})
    del libraries["test_support"]
    return libraries


def find_imported_paths(path):
    """Returns the paths of the project's modules that the module at `path` imports."""
    imports = []
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            imports += [(alias.name, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            imports += [(f"{node.module}.{alias.name}", node.module) for alias in node.names]
    return {MODULE_PATHS.get(name) or MODULE_PATHS[module] for name, module in imports if module in MODULE_PATHS}


def test_modules_are_importable():
    for name in MODULE_PATHS:
        assert importlib.import_module(name).__name__ == name


@pytest.mark.parametrize("name", tfflow.__all__)
def test_public_name_resolves(name):
    assert getattr(tfflow, name).__name__.removeprefix("tfflow.") == name


def test_build_deps_match_import_graph():
    libraries = read_build_libraries()
    library_by_path = {path: name for name, (paths, _) in libraries.items() for path in paths}
    assert set(library_by_path) == set(MODULE_PATHS.values())
    for name, (paths, dependencies) in libraries.items():
        paths = paths - {MODULE_PATHS["tfflow"]}  # It imports the public names lazily.
        imported_libraries = {library_by_path[imported] for path in paths for imported in find_imported_paths(path)}
        assert dependencies == imported_libraries - {name}, name


def test_pretrained_weights_fit_size_limit():
    byte_count = sum(path.stat().st_size for path in (ROOT / "tfflow/weights").rglob("*.npz"))
    assert 0 < byte_count < 8_000_000


@pytest.mark.parametrize("package", ["numpy", "tensorflow"])
def test_setup_admits_no_minor_version_newer_than_the_tested_one(package):
    """TensorFlow can fail at import with a newer NumPy, and tfflow imports private TensorFlow modules."""
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg", "utf-8")
    lines = [*setup["options"]["install_requires"].strip().splitlines(), setup["options.extras_require"]["gpu"]]
    specifiers = [requirement.specifier for requirement in map(Requirement, lines) if requirement.name == package]
    version = importlib.import_module(package).__version__
    major, minor = map(int, version.split(".")[:2])
    assert specifiers
    for specifier in specifiers:
        assert version in specifier
        assert f"{major}.{minor + 1}" not in specifier
