"""The public interface: imports, commands and config keys. Run this file to regenerate `public_names.txt`."""

import inspect
import json
import pkgutil
import re
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from pydoc import locate

import pytest

import monai_ext
from monai_ext import BUNDLES_DIR
from monai_ext.cli.main import main
from monai_ext.runs.migration import CHANGES

ROOT = Path(__file__).parents[1]
SIGNATURES = Path(__file__).with_name("public_names.txt")
DOCUMENTED = json.loads((ROOT / "tests/past/documented_by_0.5.0.json").read_bytes())
# The module paths that the docs of a release showed.
DOCUMENTED_EARLIER = """
    datasets.cases.read_case  datasets.discovery.load_dataset  datasets.phantoms.write_phantoms
    io.dicom_export.write_dicom_seg  io.masks.read_mask_organs  io.scans.read_scan  io.volume.Volume
    metrics.cases.score_case  metrics.files.summarise  results.measuring.measure_files  study.runner.run_study
    workflows.segment.segment_files  zoo.catalog.find_bundle
"""


def collect_public_names():
    packages = [module.name for module in pkgutil.iter_modules(monai_ext.__path__) if module.name[0] != "_"]
    modules = [monai_ext, *(import_module(f"monai_ext.{package}") for package in packages)]
    return {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in modules
        for name in sorted(getattr(module, "__all__", ()))
    }


def get_parameters(public):
    is_error = isinstance(public, type) and issubclass(public, Exception)
    return list(inspect.signature(public).parameters.values()) if callable(public) and not is_error else []


def format_signatures():
    def format_parameter(parameter):
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        return f"{stars}{parameter.name}{'' if parameter.default is parameter.empty else '='}"

    return [
        f"{name}({', '.join(map(format_parameter, get_parameters(public)))})" if callable(public) else name
        for name, public in collect_public_names().items()
    ]


def find_dotted_names(text):
    names = set(re.findall(r"(?<!from )(?<!-m )\bmonai_ext(?:\.\w+)+", text))
    for module, imported in re.findall(r"from (monai_ext[\w.]*) import (\w+(?:, \w+)*)", text):
        names |= {f"{module}.{name}" for name in imported.split(", ")}
    return names


def test_signatures_match_snapshot():
    """A line may be added, or gain an optional argument. Any other change needs a step in CHANGELOG.md."""
    assert format_signatures() == SIGNATURES.read_text().splitlines()


@pytest.mark.parametrize(
    "pattern", ["bundles/*/configs/*.json", "bundles/*/docs/*.md", "docs/*.md", "README.md", "examples/*.py"]
)
def test_configs_docs_and_examples_use_only_public_names(pattern):
    public, paths = collect_public_names(), list(ROOT.glob(pattern))
    assert paths
    assert {
        path.name: private
        for path in paths
        if (private := find_dotted_names(path.read_text("utf-8")) - public.keys())
    } == {}


def test_migration_table_resolves_to_public_or_removed_names():
    final_names = {f"monai_ext.{name}" for name in CHANGES["names"].values() if name not in CHANGES["names"]}
    assert (
        final_names - collect_public_names().keys() <= CHANGES["removed"].keys() | CHANGES["replaced"].keys()
    )


@pytest.mark.parametrize(("name", "arguments"), DOCUMENTED["imports"].items())
def test_documented_import_accepts_its_arguments(name, arguments):
    assert set(arguments) <= {parameter.name for parameter in get_parameters(collect_public_names()[name])}


@pytest.mark.parametrize(("command", "flags"), DOCUMENTED["commands"].items())
def test_documented_command_lists_its_flags(command, flags, capsys):
    with suppress(SystemExit):
        main([command, "--help"])
    usage = capsys.readouterr().out
    assert command in usage
    assert set(flags) <= {flag.replace("-", "_") for flag in re.findall(r"--(?:no-)?([\w-]+)", usage)}


@pytest.mark.parametrize(("config_name", "keys"), DOCUMENTED["config_keys"].items())
def test_documented_config_keys_exist(config_name, keys):
    config = json.loads((BUNDLES_DIR / f"unet_tsd/configs/{config_name}.json").read_bytes())
    assert set(keys) - config.keys() == set()


def test_public_docstrings_mention_every_argument():
    def find_undocumented(public):
        if not (docstring := public.__doc__):
            return ["no docstring"]
        return [arg.name for arg in get_parameters(public) if not re.search(rf"\b{arg.name}\b", docstring)]

    callables = {name: public for name, public in collect_public_names().items() if callable(public)}
    assert {
        name: missing for name, public in callables.items() if (missing := find_undocumented(public))
    } == {}


@pytest.mark.parametrize("name", DOCUMENTED_EARLIER.split())
def test_documented_module_path_resolves(name):
    package, *_, short = name.split(".")
    assert locate(f"monai_ext.{name}") is collect_public_names()[f"monai_ext.{package}.{short}"]


if __name__ == "__main__":
    SIGNATURES.write_text("\n".join(format_signatures()) + "\n")
