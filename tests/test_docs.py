"""The docs' code runs, their commands parse, their links lead somewhere, and they name all that is public."""

import re
import shlex

import click
import pytest

import tilewright as tw
from support import ROOT, python_blocks, run_python, write_demo_model
from tilewright.tools.cli import command

PAGES = sorted(
    str(path.relative_to(ROOT)) for files in ("README.md", "docs/*.md", "*/*/README.md") for path in ROOT.glob(files)
)
TESTED_ELSEWHERE = {"docs/backends.md", "docs/plugins.md", "docs/gpus.md", "plugins/cuda/README.md"}
"""By tests/plugin, and by the plugins that their code needs."""
TESTED_ELSEWHERE |= {"docs/language-models.md", "plugins/llm/README.md"}
PLUGINS_COMMANDS = {"chat"}


@pytest.mark.parametrize("page", [page for page in PAGES if python_blocks(page) and page not in TESTED_ELSEWHERE])
def test_the_python_runs(page, tmp_path):
    write_demo_model(tmp_path)
    for block in python_blocks(page):
        if '"opencl"' not in block:
            run_python(block, cwd=tmp_path)


def test_the_kits_example_is_a_test_that_passes():
    (block,) = python_blocks("docs/testing.md")
    exec(block, names := {})
    (mark,) = names["test_conformance"].pytestmark
    names["test_conformance"](next(case for case in mark.args[1] if str(case) == "op/dense"))


def commands_in(page):
    text = (ROOT / page).read_text().replace("\\\n", " ")
    return [shlex.split(line, comments=True) for line in re.findall(r"^ *tilewright (\w.*)", text, re.MULTILINE)]


def test_the_commands_parse():
    found = [words for page in PAGES for words in commands_in(page) if words[0] not in PLUGINS_COMMANDS]
    assert len(found) > 20
    for name, *arguments in found:
        context = click.Context(command.commands[name])
        context.command.make_parser(context).parse_args(arguments)


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", (ROOT / page).read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        path = (ROOT / page).parent / file if file else ROOT / page
        assert path.exists(), file
        assert not anchor or anchor in anchors(path), f"{file}#{anchor}"


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("docs/operators.md", tw.ops.__all__),
        ("docs/models.md", tw.__all__),
        ("docs/models.md", [f"tilewright {name}" for name in command.commands]),
        ("README.md", [page for page in PAGES if page.startswith("docs/")]),
    ],
    ids=["operators", "names", "commands", "pages"],
)
def test_the_docs_list_them_all(page, names):
    text = (ROOT / page).read_text()
    assert [name for name in names if not re.search(rf"[`(]{name}\b", text)] == []
