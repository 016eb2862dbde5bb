"""The import graph of `monai_ext`, including imports inside functions."""

import ast
import pkgutil
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import monai_ext

PACKAGE_DIR = Path(monai_ext.__file__).parent
# A package imports only from its own layer and those below it. docs/extending.md has the same table.
LAYERS = (
    "__main__ cli",
    "study report",
    "label review",
    "workflows",
    "bundle",
    "engines handlers",
    "zoo runs",
    "results",
    "inferers",
    "networks losses",
    "transforms",
    "metrics scoring",
    "datasets pictures visualization",
    "io organs devices distributed",
    "errors exports background memory",
)
LAYER_INDICES = {package: index for index, layer in enumerate(LAYERS) for package in layer.split()}


@pytest.fixture(scope="module")
def module_imports():
    """Map each module, such as `io.scans`, to the modules of `monai_ext` that it imports."""
    paths = {
        ".".join(path.relative_to(PACKAGE_DIR).with_suffix("").parts).removesuffix(".__init__"): path
        for path in PACKAGE_DIR.rglob("*.py")
        if path != PACKAGE_DIR / "__init__.py"
    }
    imports = {module: set() for module in paths}
    for module, path in paths.items():
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for full_name in (prefix + alias.name for alias in node.names):
                    if full_name.startswith("monai_ext."):
                        name = full_name.removeprefix("monai_ext.")
                        imports[module].add(name if name in paths else name.rpartition(".")[0])
    return {module: imported - {"", module} for module, imported in imports.items()}


def get_package(module):
    return module.partition(".")[0]


def test_layers_cover_all_packages():
    assert {module.name for module in pkgutil.iter_modules([PACKAGE_DIR])} == LAYER_INDICES.keys()


def test_imports_respect_layer_order(module_imports):
    assert "cli.parser" in module_imports["cli.main"]
    violations = [
        f"{module} imports {imported}"
        for module, imports in module_imports.items()
        for imported in imports
        if LAYER_INDICES[get_package(imported)] < LAYER_INDICES[get_package(module)]
    ]
    assert violations == []


def test_modules_have_no_import_cycle(module_imports):
    assert set(TopologicalSorter(module_imports).static_order()) == module_imports.keys()


def test_packages_have_no_import_cycle(module_imports):
    package_imports = {package: set() for package in LAYER_INDICES}
    for module, imports in module_imports.items():
        package_imports[get_package(module)] |= set(map(get_package, imports)) - {get_package(module)}
    assert set(TopologicalSorter(package_imports).static_order()) == package_imports.keys()
