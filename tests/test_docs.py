"""Each page's Python blocks run as one script on virtual GPUs, its links lead somewhere, and no name is left out."""

import dataclasses
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import dpfast

ROOT = Path(__file__).parents[1]
MANUAL = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *MANUAL, ROOT / "benchmarks/README.md", ROOT / "tests/vgpu/README.md"]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def name(page):
    return page.relative_to(ROOT).as_posix()


def read(page):
    return page.read_text(encoding="utf-8")


def code(page):
    """A block that cannot run by itself is marked `py`, not `python`."""
    return "\n".join(block for language, block in FENCED.findall(read(page)) if language == "python")


def prose(page):
    return FENCED.sub("", read(page))


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Each link's file and anchor."""
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / file).resolve() if file else page, anchor


@pytest.mark.virtual
@pytest.mark.long
@pytest.mark.parametrize("page", [page for page in (ROOT / "README.md", *MANUAL) if code(page)], ids=name)
def test_the_code_runs_free_of_races(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text(f"import torch; torch.manual_seed(0)\n{code(page)}", encoding="utf-8")
    command = [sys.executable, "-m", "tests.vgpu", "--devices", "4", script]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_to_files_and_headings(page):
    broken = [(file, to) for file, to in links(page) if not file.exists() or (to and to not in anchors(file))]
    assert broken == []


def test_the_readme_leads_to_every_page_in_the_manuals_folders():
    linked = {file for file, _ in links(ROOT / "README.md")}
    assert {page.resolve() for page in ROOT.glob("docs/*/*.md")} - linked == set()


def test_the_reference_has_every_public_name_option_and_field():
    fields = [field.name for result in (dpfast.Report, dpfast.Check) for field in dataclasses.fields(result)]
    public = {*dpfast.__all__, *inspect.signature(dpfast.FastDataParallel).parameters, *fields}
    quoted = {word for page in ROOT.glob("docs/reference/*.md") for word in re.findall(r"`(\w+)", prose(page))}
    assert public - quoted == set()


def test_the_changelog_has_this_release():
    assert f"\n## {dpfast.__version__}\n" in read(ROOT / "CHANGELOG.md")
