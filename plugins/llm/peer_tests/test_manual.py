"""The code in the manual and in the README runs. It uses a published model."""

import pytest

from support import python_blocks


@pytest.mark.parametrize("page", ["docs/language-models.md", "plugins/llm/README.md"])
def test_the_python_runs(page, capsys):
    for block in python_blocks(page):
        exec(block, {})
    assert capsys.readouterr().out.strip()
