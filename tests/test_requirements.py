"""pyproject.toml names what the package imports, within bounds that hold what is tested."""

import ast
import sys
from importlib import metadata

import pytest
import tomllib
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests import kit

PROJECT = tomllib.loads((kit.ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
INSTALLED_EXTRAS = [*EXTRAS["keras"], *EXTRAS["tensorboard"], *EXTRAS["serve"]]
REQUIREMENTS = [Requirement(line) for line in (*PROJECT["dependencies"], *INSTALLED_EXTRAS)]
FROM_THE_POPLAR_SDK = {"popdist"}


def imported_packages():
    names = set()
    for path in (kit.ROOT / "pipetune").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                modules = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
                names.update(module.partition(".")[0] for module in modules)
    return names - set(sys.stdlib_module_names) - {"pipetune"} - FROM_THE_POPLAR_SDK


@pytest.mark.slow
def test_every_import_is_declared():
    declared, providers = {canonicalize_name(each.name) for each in REQUIREMENTS}, metadata.packages_distributions()
    assert {
        name for name in imported_packages() if not declared & set(map(canonicalize_name, providers[name]))
    } == set()


def test_the_tested_versions_are_within_the_bounds():
    here = {each.name: each.specifier for each in REQUIREMENTS if each.marker is None or each.marker.evaluate()}
    assert [name for name, bounds in here.items() if metadata.version(name) not in bounds] == []
    assert "0.19.9" not in here["wandb"]  # which has no reinit="create_new"


def test_a_plain_installation_brings_no_tensorflow_keras_or_numba():
    pinned = (kit.ROOT / "requirements.txt").read_text().split()
    names = {Requirement(line).name for line in (*PROJECT["dependencies"], *pinned)}
    assert not names & {"tensorflow", "keras", "numba"}
