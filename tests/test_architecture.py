"""The imports keep to the order of docs/architecture.md, and a stranger can find each module's job and each class."""

import ast
import collections
import graphlib
import importlib.util
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
PARTS = re.findall(
    r"^\| (`.*?) \|", re.search(r"## The parts(.*?)^## ", PAGE, re.DOTALL | re.MULTILINE)[1], re.MULTILINE
)
ORDER = re.findall(r"`([\w.]+)`", " ".join(PARTS))
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "dpfast").rglob("*.py")
}


def parsed(path):
    return ast.parse(path.read_text(encoding="utf-8"))


def imports(module):
    """The package's modules that one imports, also inside functions and for type checkers."""
    package = module if FILES[module].stem == "__init__" else module.rpartition(".")[0]
    found = set()
    for node in ast.walk(parsed(FILES[module])):
        if isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            found.update(f"{base}.{alias.name}" if f"{base}.{alias.name}" in FILES else base for alias in node.names)
    return found & FILES.keys()


def part(module):
    """Its entry in the order."""
    name = module.partition(".")[2] or "__init__"
    return name if name in ORDER else name.partition(".")[0]


def test_imports_go_down_the_documented_order():
    assert sorted(ORDER) == sorted(set(map(part, FILES)))
    pairs = [(module, other) for module in FILES for other in imports(module)]
    assert [pair for pair in pairs if ORDER.index(part(pair[0])) > ORDER.index(part(pair[1]))] == []


def test_there_is_no_import_cycle():
    assert len(list(graphlib.TopologicalSorter({module: imports(module) for module in FILES}).static_order())) > 50


def test_every_module_says_what_its_job_is():
    assert [name for name, path in FILES.items() if not ast.get_docstring(parsed(path))] == []


def test_no_two_classes_have_one_name():
    bodies = (parsed(path).body for path in FILES.values())
    names = collections.Counter(node.name for body in bodies for node in body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
