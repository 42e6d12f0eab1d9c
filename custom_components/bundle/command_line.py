"""Workarounds for the `python -m monai.bundle` command. They do nothing in any other process."""

import ctypes
import gc
import os
import platform
import sys
from functools import cache
from pathlib import Path
from types import SimpleNamespace, TracebackType
from typing import Any, NamedTuple

from fire.parser import DefaultParseValue

from custom_components.errors import BundleError, find_bundle_error

BASE_CONFIGS = {"train.json", "inference.json"}
#: The base config that each shipped overlay requires; None if it accepts both.
OVERLAY_BASES = {
    "paper.json": None,
    "stock.json": None,
    "evaluate.json": "inference.json",
    "measure.json": "inference.json",
    "multi_gpu_train.json": "train.json",
}
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -3, -8  # from glibc's malloc.h


class Arguments(NamedTuple):
    """The unparsed words of the command. An option without a value has the value "True"."""

    positional: list[str]
    options: dict[str, str]

    @property
    def config_files(self) -> list[Path]:
        files = DefaultParseValue(text := self.options.get("config_file", "[]"))
        return [Path(file) for file in (files if isinstance(files, list | tuple) else [text])]


def parse_arguments(words: list[str]) -> Arguments:
    """Split `words` as Fire does, but keep each value as a string."""
    words, positional, options = list(words), [], {}
    while words and (word := words.pop(0)) != "--":
        name, equals, value = word.removeprefix("--").partition("=")
        if not word.startswith("--"):
            positional.append(word)
        elif not equals and words and not words[0].startswith("--"):
            options[name.replace("-", "_")] = words.pop(0)
        else:
            options[name.replace("-", "_")] = value if equals else "True"
    return Arguments(positional, options)


@cache
def get_arguments() -> Arguments:
    """Return the arguments of this process if it is the `monai.bundle` command; otherwise empty ones."""
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    return parse_arguments(sys.argv[1:] if spec and spec.name == "monai.bundle.__main__" else [])


def resolve_paths(**settings: Any) -> SimpleNamespace:
    """Return each path setting as a string or None, as it was typed.

    Fire would truncate `case#1` at the #, and convert `2024` to an integer.
    """
    paths = {}
    for name, value in settings.items():
        text = get_arguments().options.get(name)
        if text in ("", "True"):
            raise BundleError(f"--{name} requires a path, but none was given")
        if text is not None and not text.startswith(("$", "@", "%")) and text != "None":
            value = text
        paths[name] = None if value is None else str(Path(str(value)).expanduser())
    return SimpleNamespace(**paths)


def validate_arguments(arguments: Arguments) -> None:
    """Reject words that Fire would assign to other parameters, and config files in a wrong order."""
    if names := [file.name for file in arguments.config_files]:
        if names[0] in OVERLAY_BASES or BASE_CONFIGS & set(names[1:]):
            raise BundleError(
                "config_file must start with train.json or inference.json, followed by overlays"
            )
        for name in names[1:] if names[0] in BASE_CONFIGS else ():
            if (base := OVERLAY_BASES.get(name)) not in (None, names[0]):
                raise BundleError(f"{name} must follow {base}, not {names[0]}")
    if arguments.positional[:1] == ["run"] and len(arguments.positional) > 2:
        raise BundleError(
            f"{arguments.positional[2]!r} belongs to no setting; quote a path that contains spaces, "
            "and pass several scans as their directory and several configs as a list"
        )


def configure_process() -> None:
    """Print a `BundleError` as one line, validate the arguments, and tune memory management."""
    if not get_arguments().positional or sys.excepthook is _print_error:
        return
    sys.excepthook = _print_error
    validate_arguments(get_arguments())
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # for --tracking mlflow
    gc.freeze()  # the imported libraries' objects live until exit, so traversing them only costs time
    if platform.libc_ver()[0] == "glibc":
        # Reuse freed feature maps: returning them to the system takes a tenth of a training step.
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 32 << 20)
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 256 << 20)
        ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)  # otherwise each thread keeps its own freed memory


def _print_error(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    if cause := find_bundle_error(error):
        print(f"error: {cause}", file=sys.stderr)
    elif kind is KeyboardInterrupt:
        print("interrupted; to continue, repeat the command with --resume True", file=sys.stderr)
    else:
        sys.__excepthook__(kind, error, traceback)
