"""A study's design (shared settings, variants and seeds) and its stored form, `study.json`."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any, Self

from monai.bundle import ConfigParser

from monai_ext.errors import InputError, find_closest_name, select_option
from monai_ext.io.json_file import read_json_object
from monai_ext.metrics.cases import validate_protocol
from monai_ext.runs.state import write_json
from monai_ext.study.presets import PRESETS, RECIPES, VARIANTS, Settings, Variant, parse_variant
from monai_ext.zoo.catalog import CATALOG

FORMAT_VERSION = 1
DESIGN_FILE = "study.json"
# Each key of study.json, and the attribute of `StudyDesign` that it stores. The keys must not change.
STORED_FIELDS = {
    "dataset_dir": "dataset_dir",
    "preset": "preset",
    "recipe": "recipe",
    "protocol": "protocol",
    "settings": "settings",
    "search": "search",
    "folds": "folds",
    "seeds": "seeds",
    "digests": "config_digests",
}
STORED_VARIANT_FIELDS = ("bundle", "baseline", "settings", "overlays")
STUDY_OUTPUTS = ("runs", "report", "folds", "split.json", "digests.json")
OPTIONS = ("preset", "bundles", "seeds", "folds", "recipe", "protocol", "search", "jobs", "slurm", "dry_run")
# Config keys that the study sets itself, each with a hint for the error message.
RESERVED_SETTINGS = {
    "seed": "Use --seeds.",
    "heads": "Select the networks with --bundles.",
    "device": "Select GPUs with CUDA_VISIBLE_DEVICES.",
    **dict.fromkeys(("dataset_dir", "output_dir", "bundle_root", "on_phantoms"), "Omit it."),
}
# These define the cases and organs that are scored, so validation Dice cannot compare their values.
UNSEARCHABLE_SETTINGS = ("organs", "label_scheme", "split_seed", "split_file")
MAX_SEED_RANGE = 1000


@dataclass(frozen=True)
class StudyDesign:
    """The design of a study. Once it has started, only the fields from `seeds` on can be extended."""

    dataset_dir: str
    preset: str
    recipe: str
    protocol: str
    settings: Settings
    search: dict[str, list[Any]]
    folds: int | None = None
    seeds: dict[str, list[int]] = field(default_factory=dict)  # by variant
    config_digests: dict[str, str] = field(default_factory=dict)  # by bundle, as of its first run
    custom_variants: dict[str, Variant] = field(default_factory=dict)  # bundle directories and overlays

    def list_candidates(self, config_keys: set[str]) -> list[Settings]:
        """Cross the preset's candidates with `search`, omitting shared settings and unknown keys."""
        candidates: list[Settings] = []
        for base, *values in product(PRESETS[self.preset].candidates, *self.search.values()):
            merged = filter_settings(base | dict(zip(self.search, values, strict=True)), config_keys)
            candidate = {name: value for name, value in merged.items() if name not in self.settings}
            if candidate not in candidates:
                candidates.append(candidate)
        return candidates

    @property
    def variants(self) -> dict[str, Variant]:
        return VARIANTS | self.custom_variants

    def add_variants(self, bundles: Sequence[str | Path]) -> tuple[Self, list[str]]:
        """Return a copy that defines every entry of `bundles`, and the variant names of those entries."""
        custom_variants, names = dict(self.custom_variants), []
        for entry in [
            str(entry) for bundle in bundles for entry in (CATALOG if bundle == "all" else [bundle])
        ]:
            name, variant = parse_variant(entry, VARIANTS | custom_variants)
            names.append(name)
            if name not in VARIANTS:
                custom_variants[name] = variant
        return replace(self, custom_variants=custom_variants), names

    def get_baseline(self, name: str) -> str | None:
        """Return the variant of this study that variant `name` is compared with.

        A custom variant whose own baseline is not in the study gets the first variant that has no baseline.
        """
        roots = [other for other in self.seeds if self.variants[other].baseline not in self.seeds]
        if name not in roots:
            return self.variants[name].baseline
        return roots[0] if name in self.custom_variants and name != roots[0] else None

    def select_seeds(self, names: Sequence[str] | None, seeds: Sequence[int] | None) -> dict[str, list[int]]:
        """Return the seeds to run, by variant. None defaults to the study's values, then to the preset's."""
        if names is None and seeds is None and self.seeds:
            return self.seeds
        preset = PRESETS[self.preset]
        if names is None:
            names = list(self.seeds or preset.variants)
        if seeds is None:
            seeds = [seed for variant_seeds in self.seeds.values() for seed in variant_seeds] or preset.seeds
        if not names or not seeds:
            raise InputError("A study requires at least one bundle and one seed.")
        return {name: sorted(set(seeds)) for name in names}

    def add_seeds(self, selected: dict[str, list[int]]) -> Self:
        """Return a copy that also has the variants and seeds in `selected`."""
        merged = {name: sorted({*self.seeds.get(name, ()), *seeds}) for name, seeds in selected.items()}
        return replace(self, seeds=self.seeds | merged)


def write_design(design: StudyDesign, study_dir: Path) -> None:
    """Write `design` to `study.json` in `study_dir`."""
    fields = {key: getattr(design, attribute) for key, attribute in STORED_FIELDS.items()}
    if design.custom_variants:
        fields["variants"] = {
            name: {key: getattr(variant, key) for key in STORED_VARIANT_FIELDS}
            for name, variant in design.custom_variants.items()
        }
    write_json(study_dir / DESIGN_FILE, {"format_version": FORMAT_VERSION, **fields})


def read_design(study_dir: Path) -> StudyDesign:
    """Read `study.json` in `study_dir`, as written by any release."""
    path = study_dir / DESIGN_FILE
    record: dict[str, Any] = {"folds": None} | read_json_object(path)
    variants = {
        name: Variant(stored["bundle"], stored["baseline"], stored["settings"], tuple(stored["overlays"]))
        for name, stored in record.pop("variants", {}).items()
    }
    if record.pop("format_version", None) != FORMAT_VERSION or record.keys() != STORED_FIELDS.keys():
        raise InputError(f"{path}: is not a study of format version {FORMAT_VERSION}. Use a new directory.")
    fields = {attribute: record[key] for key, attribute in STORED_FIELDS.items()}
    return StudyDesign(**fields, custom_variants=variants)


def resolve_design(
    study_dir: Path, options: dict[str, Any], settings: Settings, bundles: Sequence[str | Path]
) -> tuple[StudyDesign, list[str]]:
    """Return the design stored in `study_dir`, or a new one, and the variant names of `bundles`.

    Args:
        study_dir: directory of the study, which need not exist.
        options: dataset_dir, preset, recipe, protocol, search and folds. None means unspecified.
        settings: config overrides for all runs. Like `options`, they must agree with a stored design.
        bundles: entries of `--bundles`, which are added to the design.
    """
    options = {name: value for name, value in options.items() if value is not None}
    # The JSON round trip turns tuples into lists, so that values compare equal to stored ones.
    options, settings = json.loads(json.dumps([options, settings], default=str))
    is_new = not (study_dir / DESIGN_FILE).exists()
    if is_new and (study_dir.is_file() or any((study_dir / name).exists() for name in STUDY_OUTPUTS)):
        raise InputError(
            f"{study_dir}: is not a study, and contains files that a study would overwrite. "
            "Use a new directory."
        )
    design = _create_design(options, settings) if is_new else read_design(study_dir)
    design, names = design.add_variants(bundles)
    _validate_setting_names(settings, options.get("search", {}), design)
    values = [(name, getattr(design, name), value) for name, value in options.items()]
    values += [(name, design.settings.get(name, "the bundle's"), value) for name, value in settings.items()]
    if conflicts := [f"{name} is {stored}, not {value}" for name, stored, value in values if stored != value]:
        raise InputError(
            f"{study_dir}: this study's {'; '.join(conflicts)}.\n"
            "Omit a setting to keep its stored value, or use a new directory."
        )
    return design, names


def read_config_keys(files: Iterable[str | Path]) -> set[str]:
    """Read the top-level keys that a config and its overlays set, without MONAI's `+` merge prefix."""
    keys = set()
    for path in map(Path, files):
        if not path.is_file():
            raise InputError(f"{path}: no such file. The study's bundles and recipe require it.")
        try:
            config = ConfigParser.load_config_file(path)
            keys |= {_get_top_level_key(key.removeprefix("+")) for key in config.keys()}  # noqa: SIM118
        except Exception as error:  # JSON and YAML errors share no other base class.
            raise InputError(f"{path}: is not a valid config: {error}") from error
    return keys


def filter_settings(settings: Settings, config_keys: set[str]) -> Settings:
    """Keep the settings whose top-level key is in `config_keys`."""
    return {name: value for name, value in settings.items() if _get_top_level_key(name) in config_keys}


def parse_seeds(text: str) -> list[int]:
    """Parse a list of seeds such as `0,1,2`, or an inclusive range such as `0-2`."""
    seeds: list[int] = []
    for part in text.strip("[]()").split(","):
        match = re.fullmatch(r"\s*(\d{1,9})(?:-(\d{1,9}))?\s*", part)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else ()
        if not 0 < len(span) <= MAX_SEED_RANGE:
            raise InputError(
                f"--seeds takes a list such as 0,1,2 or a range of up to {MAX_SEED_RANGE}, not {text!r}."
            )
        seeds += span
    return seeds


def _create_design(options: dict[str, Any], settings: Settings) -> StudyDesign:
    preset_name = options.get("preset", "default")
    preset = select_option("preset", preset_name, PRESETS)
    recipe = options.get("recipe", preset.recipe)
    _, default_protocol = select_option("recipe", recipe, RECIPES)
    protocol = options.get("protocol", preset.protocol or default_protocol)
    validate_protocol(protocol)
    if (folds := options.get("folds")) is not None and folds < 2:
        raise InputError(f"--folds must be 2 or more, not {folds}.")
    settings, search = preset.settings | settings, options.get("search", {})
    return StudyDesign(options["dataset_dir"], preset_name, recipe, protocol, settings, search, folds)


def _validate_setting_names(settings: Settings, search: Any, design: StudyDesign) -> None:
    if not isinstance(search, dict) or not all(isinstance(v, list) and v for v in search.values()):
        raise InputError('--search takes lists of values by name, as in "{boundary_weight: [0.5, 1]}".')
    config_keys = read_config_keys(
        {file for variant in design.variants.values() for file in variant.list_config_files("ours")}
    )
    known = filter_settings(settings | search, config_keys)
    for name in (*settings, *search):
        if name in RESERVED_SETTINGS:
            raise InputError(f"A study sets {name} itself. {RESERVED_SETTINGS[name]}")
        if name not in known:
            suggestion = find_closest_name(name, [*OPTIONS, *(config_keys - RESERVED_SETTINGS.keys())])
            raise InputError(f"Unknown setting '{name}'. Did you mean '{suggestion}'?")
        if name in search and (name in settings or name in UNSEARCHABLE_SETTINGS):
            raise InputError(f"{name} is the same for all runs, so it cannot be in --search.")


def _get_top_level_key(config_id: str) -> str:
    """Return the first part of an id such as `network_def#grid`."""
    return re.split("#|::", config_id)[0]
