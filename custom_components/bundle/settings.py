"""Validation of the settings, which MONAI accepts under any name and with any type."""

import json
import re
from collections.abc import Collection
from difflib import get_close_matches
from pathlib import Path
from typing import Any, cast

from monai.bundle.utils import DEFAULT_MLFLOW_SETTINGS

from custom_components.errors import BundleError

POSITIVE_SETTINGS = ("epochs", "steps_per_epoch", "batch_size", "val_interval", "fold", "level_crops")
LIST_SETTINGS = {"window": int, "channels": int, "hu_window": int | float}
#: Defaults of the right type for settings whose config value is computed.
COMPUTED_DEFAULTS = {"learning_rate": 0.0, "batch_size": 0, "monai_label": False, "levels": False}
SECTIONS = ("train", "validate")
#: Ids that MONAI reads although the config does not refer to them.
RUNNER_IDS = (
    "initialize",
    "finalize",
    "displayable_configs",
    *cast(dict, DEFAULT_MLFLOW_SETTINGS["configs"]),
)


def validate_config(config: dict[str, Any], config_directory: Path, run_ids: Collection[str] = ()) -> None:
    """Reject an id that has no effect, and a setting of another type than its default.

    An id has an effect if a config file that `config` includes defines it, or if `config` refers to it.

    Args:
        config: the merged, unresolved config.
        config_directory: the directory of the bundle's config files.
        run_ids: the ids that the workflow evaluates.
    """
    defaults: dict[str, Any] = {}
    for path in sorted(config_directory.glob("*.json"), key=lambda path: path.stat().st_size):
        ids = _flatten_sections(json.loads(path.read_bytes()))
        if path.name != "monailabel_train.json" and all(name in config for name in ids if "#" not in name):
            defaults |= ids  # the base config is the largest file, so its values take precedence
    text = json.dumps(config, default=lambda _: None).replace("::", "#")
    references = {match for pair in re.findall(r"[@%]((\w+)(?:#\w+)?)", text) for match in pair}
    known = {*defaults, *references, *RUNNER_IDS, *run_ids}
    for name, value in _flatten_sections(config).items():
        content = json.dumps(value, default=lambda _: None).replace("::", "#")
        # MONAI has already replaced each %macro with a copy of its target.
        is_copied = isinstance(value, dict | list) and len(value) > 0 and text.count(content) > 1
        is_used = is_copied or re.search(r"\$(import|from) ", content)
        if name not in known and "_" not in (name[0], name[-1]) and not is_used and value != "@run":
            matches = get_close_matches(name.lower(), defaults, n=1)
            hint = f"did you mean {matches[0]}?" if matches else "the settings come first in the config file"
            raise BundleError(f"there is no setting {name}; {hint}")
        if not (value is None or isinstance(value, dict) or str(value).startswith(("$", "@", "%"))):
            _validate_value(name, value, (defaults | COMPUTED_DEFAULTS).get(name))


def validate_run_id(run_id: str, config: dict[str, Any]) -> None:
    """Reject a missing id, and a section such as `train`, whose evaluation would do nothing."""
    content = config.get(run_id)
    is_missing = content is None and re.fullmatch(r"[^#:]+", run_id)
    if is_missing or (isinstance(content, dict) and "_target_" not in content):
        aliases = [name for name, value in config.items() if value == "@run"] or ["run"]
        raise BundleError(f"there is nothing to run as {run_id!r}; did you mean run {aliases[-1]}?")


def _flatten_sections(config: dict[str, Any]) -> dict[str, Any]:
    ids = {name.lstrip("+"): value for name, value in config.items()}
    sections = {name: ids.pop(name) for name in SECTIONS if isinstance(ids.get(name), dict)}
    return ids | {f"{name}#{key}": value for name in sections for key, value in sections[name].items()}


def _validate_value(name: str, value: Any, default: Any) -> None:
    if isinstance(default, bool):
        if value not in (True, False, "true"):  # any other string would be truthy
            raise BundleError(f"{name} must be True or False, with a capital letter, got {value!r}")
    elif isinstance(default, int | float):
        kind, minimum = (
            "an integer" if isinstance(default, int) else "a number",
            int(name in POSITIVE_SETTINGS),
        )
        if isinstance(value, bool) or not isinstance(value, int | type(default)) or value < minimum:
            raise BundleError(f"{name} must be {kind} of at least {minimum}, got {value!r}")
        if name == "pretraining" and value > 1:
            raise BundleError(f"pretraining must be in [0, 1], got {value!r}")
    elif element_type := LIST_SETTINGS.get(name):
        elements = value if isinstance(value, list | tuple) else []
        if len(elements) < 2 or not all(isinstance(element, element_type) for element in elements):  # type: ignore[arg-type]
            example = default if isinstance(default, list) else [32, 32, 64, 96]
            raise BundleError(f"{name} must be a list of numbers such as '{example}', got {value!r}")
