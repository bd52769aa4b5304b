"""The manual holds together, and names only what exists."""

import json
import re
import runpy
from collections import Counter

import pytest
from pages import GENERATED, WRITTEN, blocks_of, prose_of
from toys import ROOT

from capsulate.cli import create_app
from capsulate.settings.files import shipped_recipes

CHANGELOG = ROOT / "CHANGELOG.md"
NOTEBOOK = ROOT / "examples/first-capsules.ipynb"
FLAGS_OF_OTHER_TOOLS = {"--help", "--torch-backend", "--max-restarts", "--only", "--turns"}


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def anchors(page):
    """As GitHub makes them. A heading that repeats an earlier one gets a number."""
    seen, found = Counter(), set()
    for heading in re.findall(r"(?m)^#+ (.*)", prose_of(page)):
        anchor = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        found.add(f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor)
        seen[anchor] += 1
    return found


def arguments_of(command):
    return [argument for argument in command.assemble_argument_collection(parse_docstring=True) if argument.show]


def commands():
    app = create_app()
    return {name: app[name] for name in app if not name.startswith("-")}


@pytest.mark.parametrize("page", [*WRITTEN, *GENERATED, CHANGELOG, NOTEBOOK], ids=name_of)
def test_every_link_leads_to_a_file_and_a_heading(page):
    if page == NOTEBOOK:
        cells = json.loads(page.read_bytes())["cells"]
        prose = "".join(line for cell in cells if cell["cell_type"] == "markdown" for line in cell["source"])
    else:
        prose = prose_of(page)
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", re.sub(r"`[^`]*`", "", prose)):
        file, _, heading = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not heading or heading in anchors(target), link


def test_every_page_that_the_code_names_exists():
    files = [file for folder in ("src", "benchmarks", "examples") for file in (ROOT / folder).rglob("*.py")]
    named = {name for file in files for name in re.findall(r"docs/[\w/]+\.md", file.read_text(encoding="utf-8"))}
    assert len(named) > 5
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_prose_names_only_flags_recipes_and_files_that_exist():
    spans = " ".join(span for page in WRITTEN for span in re.findall(r"`([^`]*)`", prose_of(page)))
    flags = {name for command in commands().values() for argument in arguments_of(command) for name in argument.names}
    named_flags = set(re.findall(r"--[a-z][\w-]+", spans))
    assert len(named_flags) > 40
    assert named_flags - flags - FLAGS_OF_OTHER_TOOLS == set()
    recipes = re.findall(r"\b(?:best|default|short|quick)-[a-z0-9+-]*[a-z0-9+](?![\w<-])", spans)
    assert set(recipes) - set(shipped_recipes()) == set()
    for file in re.findall(r"(?<![\w/])(?:benchmarks|tests)/[\w./]+", spans):
        assert (ROOT / file).exists(), file
    for file in re.findall(r"`([\w/]+/(?:\w+\.py)?)`", prose_of(ROOT / "docs/architecture.md")):
        assert (ROOT / "src/capsulate" / file).exists() or (ROOT / file).exists(), file


def test_every_block_says_its_language():
    """The tests run each `sh` and `python` block, so one without a language could hide from them."""
    languages = {language for page in WRITTEN for language, _ in blocks_of(page)}
    assert languages <= {"sh", "python", "text", "c", "toml"}
    texts = [text for page in WRITTEN for language, text in blocks_of(page) if language == "text"]
    assert [text for text in texts if re.search(r"(?m)^capsulate ", text)] == []


def test_the_reference_is_not_stale():
    pages = runpy.run_path(ROOT / "docs/reference/generate.py")["PAGES"]
    assert sorted(pages) == [page.name for page in GENERATED]
    for page in GENERATED:
        assert page.read_text(encoding="utf-8") == pages[page.name](), "Run `make reference`."


def test_every_python_name_is_described():
    page = (ROOT / "docs/reference/python.md").read_text(encoding="utf-8")
    assert re.findall(r"(?m)^.*`: $", page) == []
    assert re.findall(r"(?m)^[A-Z]\w+\(.*", prose_of(ROOT / "docs/reference/python.md")) == []  # a dataclass's own


def test_every_option_says_its_default_and_the_common_ones_come_first():
    for name, command in commands().items():
        for argument in arguments_of(command):
            is_needed = argument.required or argument.name == "PATHS"
            assert is_needed or ". Default: " in argument.parameter.help, (name, argument.name)
    first = [argument.name for argument in arguments_of(commands()["train"])[:12]]
    assert {"--out", "--model", "--epochs", "--backbone", "--device"} <= set(first)
