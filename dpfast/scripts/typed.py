"""`--option NAME=VALUE` as people type it, or paste it from a message through a shell that takes the quotes away."""

from __future__ import annotations

import ast
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from .settings import Settings

FLAG = "--option"
_WORDS = {"true": True, "false": False, "none": None, "null": None}
_TOKEN = re.compile(r"""("[^"]*"|'[^']*')|(cuda:\d+|[^\s\[\]{}(),:'"]+)""")  # a string, or a bare word
_NEXT_OPTION = re.compile(r",\s*(?=[A-Za-z_][\w.]*\s*=)")


def mend(argv: Sequence[str]) -> list[str]:
    """Joins an option that the shell has cut at its spaces. The script's own arguments stay as they are."""
    words, at = list(argv), 1
    while at < len(words) and words[at].startswith("-") and words[at] != "--":
        if words[at].partition("=")[0] == FLAG:
            at += words[at] == FLAG
            while at + 1 < len(words) and _goes_on(words[at], words[at + 1]):
                words[at : at + 2] = [f"{words[at]} {words[at + 1]}"]
        at += 1 + (words[at] == "--allow")
    return words


def read(options: Sequence[str], checking: bool) -> Settings:
    by_class: dict[str, dict[str, Any]] = {}
    for option in (part for given in options for part in _NEXT_OPTION.split(given)):
        key, _, text = map(str.strip, option.partition("="))
        if not text:
            raise ValueError(f"{FLAG} {option} has no value. Write NAME=VALUE, as in {FLAG} sync_batchnorm=True.")
        cls, _, name = key.rpartition(".")
        name, value = name.replace("-", "_"), _value(name, text)
        is_one_device = name == "device_ids" and type(value) in (int, str)
        by_class.setdefault(cls, {})[name] = [value] if is_one_device else value
    return Settings(by_class.pop("", {}), by_class, checking)


def write(options: Mapping[str, Any]) -> str:
    """The words that `read` takes for these options."""
    return " ".join(f"{FLAG} {shlex.quote(f'{name}={_spelt(value)}')}" for name, value in options.items())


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
