"""A patch's options, given as keywords or on the command line.

They are checked without touching CUDA, since the script may yet set CUDA_VISIBLE_DEVICES. `--option NAME=VALUE` is read
as people type it, or paste it from a message through a shell that takes the quotes away.
"""

from __future__ import annotations

import ast
import dataclasses
import difflib
import itertools
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from .. import _torch
from ..devices import CPU
from ..options import Options

OPTION = "--option"
_SHARD = "shard_optimizer"  # the one option that is not the wrapper's
NAMES = ("device_ids", _SHARD, *(field.name for field in dataclasses.fields(Options) if field.name != "devices"))
_WORDS = {"true": True, "false": False, "none": None, "null": None}
_TOKEN = re.compile(r"""("[^"]*"|'[^']*')|(cuda:\d+|[^\s\[\]{}(),:'"]+)""")  # a string, or a bare word
_NEXT_OPTION = re.compile(r",\s*(?=[A-Za-z_][\w.]*\s*=)")


@dataclasses.dataclass(frozen=True)
class Settings:
    """`options` are for every wrapper, and those in `by_class` for the wrappers of a module class of that name."""

    options: Mapping[str, Any]
    by_class: Mapping[str, Mapping[str, Any]]
    checking: bool = False  # for the `check` command, which needs a wrapper even where there is nothing to split over

    def __post_init__(self) -> None:
        _check(self.options)
        if not isinstance(self.by_class, Mapping) or not all(
            isinstance(name, str) and isinstance(own, Mapping) for name, own in self.by_class.items()
        ):
            raise TypeError(f'by_class is {self.by_class!r}. Give options by class name, as {{"Net": {{"dim": 1}}}}.')
        for own in self.by_class.values():
            _check({**self.options, **own})

    @property
    def shards_any_optimizer(self) -> bool:
        return any(options.get(_SHARD) for options in (self.options, *self.by_class.values()))

    def shards_optimizer(self, module: nn.Module) -> bool:
        return self.by_class.get(class_name(module), {}).get(_SHARD, self.options.get(_SHARD, False))

    def of(self, module: Any) -> dict[str, Any]:
        """The keywords for its wrapper."""
        options = {**self.options, **self.by_class.get(class_name(module), {})}
        options.pop(_SHARD, None)
        parts = options.get("whole_batch")
        if isinstance(module, nn.Module) and isinstance(parts, (str, list, tuple, set)):
            options["whole_batch"] = [_part(module, part) for part in ([parts] if isinstance(parts, str) else parts)]
        return options


def class_name(module: Any) -> str:
    return type(_torch.uncompiled(module) if isinstance(module, nn.Module) else module).__name__


def _part(module: nn.Module, part: Any) -> Any:
    """A command line can only name a class. A submodule or a method of the same name comes first."""
    if not isinstance(part, str) or hasattr(module, part.partition(".")[0]):
        return part
    classes = (cls for inner in module.modules() for cls in type(inner).__mro__ if issubclass(cls, nn.Module))
    return next((cls for cls in classes if cls.__name__ == part.rpartition(".")[2]), part)


def _check(options: Mapping[str, Any]) -> None:
    for name in options:
        if name not in NAMES:
            close = difflib.get_close_matches(name, NAMES, 1)
            hint = f"Did you mean {close[0]}?" if close else f"The options are {', '.join(NAMES)}."
            raise TypeError(f"There is no option {name!r}. {hint}")
    rest = dict(options)
    if not isinstance(shards := rest.pop(_SHARD, False), bool):
        raise TypeError(f"{_SHARD} must be True or False, not {shards!r}.")
    lanes, output = rest.pop("device_ids", None), rest.pop("output_device", None)
    if lanes is not None and not (isinstance(lanes, (list, tuple, range)) and lanes and all(map(_is_device, lanes))):
        raise ValueError(f'device_ids is {lanes!r}. Give a list of devices, such as [0, 1] or ["cpu", "cpu"].')
    if output is not None and not _is_device(output):
        raise ValueError(f'output_device is {output!r}. Use a GPU\'s index or "cpu".')
    Options((CPU,) * len(lanes or ()), CPU, **rest)


def _is_device(device: Any) -> bool:
    try:
        return device >= -1 if isinstance(device, int) else torch.device(device).type in ("cpu", "cuda")
    except (RuntimeError, TypeError):
        return False


def explain_flag(flag: str) -> str:
    """For one that the command does not have."""
    word, _, value = flag.partition("=")
    if (name := word.lstrip("-").replace("-", "_")) in NAMES:
        return f"There is no flag {word}. Write {OPTION} {shlex.quote(name + '=' + (value or 'VALUE'))}."
    return f"There is no flag {word}. The script's own arguments go after its name."


def misplaced_options(arguments: Sequence[str]) -> list[str]:
    """A script that reads no arguments, or only those that it knows, would drop these without a word."""
    given = (following for word, following in itertools.pairwise(_split_flags(arguments)) if word == OPTION)
    return [
        f"{OPTION} {option} goes to the script, since it comes after the script's name. Put dpfast's options before it."
        for option in given
        if option.partition("=")[0].rpartition(".")[2] in NAMES
    ]


def _split_flags(words: Sequence[str]) -> list[str]:
    return [part for word in words for part in (word.split("=", 1) if word.startswith(f"{OPTION}=") else [word])]


def rejoin_options(argv: Sequence[str]) -> list[str]:
    """Joins an option that the shell has cut at its spaces. The script's own arguments stay as they are."""
    words, at = list(argv), 1
    while at < len(words) and words[at].startswith("-") and words[at] != "--":
        if words[at].partition("=")[0] == OPTION:
            at += words[at] == OPTION
            while at + 1 < len(words) and _goes_on(words[at], words[at + 1]):
                words[at : at + 2] = [f"{words[at]} {words[at + 1]}"]
        at += 1 + (words[at] == "--allow")
    return words


def parse_options(options: Sequence[str], checking: bool) -> Settings:
    by_class: dict[str, dict[str, Any]] = {}
    for option in (part for given in options for part in _NEXT_OPTION.split(given)):
        key, _, text = map(str.strip, option.partition("="))
        if not text:
            raise ValueError(f"{OPTION} {option} has no value. Write NAME=VALUE, as in {OPTION} sync_batchnorm=True.")
        cls, _, name = key.rpartition(".")
        name, value = name.replace("-", "_"), _value(name, text)
        is_one_device = name == "device_ids" and type(value) in (int, str)
        by_class.setdefault(cls, {})[name] = [value] if is_one_device else value
    return Settings(by_class.pop("", {}), by_class, checking)


def format_options(options: Mapping[str, Any]) -> str:
    """The words that `parse_options` takes for these options."""
    return " ".join(f"{OPTION} {shlex.quote(f'{name}={_spelt(value)}')}" for name, value in options.items())


def _goes_on(word: str, following: str) -> bool:
    is_open = sum(map(word.count, "([{")) > sum(map(word.count, ")]}"))
    can_follow = not following.endswith(".py") and not following.startswith(("--", "-m"))
    return can_follow and (is_open or word.endswith(("=", ",")) or following.startswith("="))


def _value(name: str, text: str) -> Any:
    """A Python literal in which words need no quotes, or else the text itself."""
    leaves: list[Any] = []

    def number(token: re.Match[str]) -> str:
        leaves.append(token[1][1:-1] if token[1] else _word(token[2]))
        return str(len(leaves) - 1)

    def filled(shape: Any) -> Any:
        if isinstance(shape, dict):
            return {filled(key): filled(member) for key, member in shape.items()}
        return leaves[shape] if isinstance(shape, int) else type(shape)(map(filled, shape))

    try:
        return filled(ast.literal_eval(_TOKEN.sub(number, re.sub(r"""float\(["']?([\w+-]+)["']?\)""", r"\1", text))))
    except (ValueError, SyntaxError, TypeError):
        if re.search(r"[][(){}]", text):
            raise ValueError(
                f"{name} is {text!r}, which cannot be read. Write a list or a dict as in Python."
            ) from None
        return text


def _word(word: str) -> Any:
    for convert in (int, float):
        try:
            return convert(word.replace("math.", "").replace("torch.inf", "inf"))
        except ValueError:
            continue
    return _WORDS.get(word.lower(), word)


def _spelt(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_spelt(key)}: {_spelt(member)}" for key, member in value.items()) + "}"
    if isinstance(value, (list, tuple)):
        inside = ", ".join(map(_spelt, value))
        return f"[{inside}]" if isinstance(value, list) else f"({inside}{',' * (len(value) == 1)})"
    return value.__name__ if isinstance(value, type) else f'"{value}"' if isinstance(value, str) else repr(value)
