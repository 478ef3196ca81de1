import re
import shlex
from pathlib import Path

import pytest
import typer

from ascend_llm.cli import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
# An example that starts with an import is a whole program, and needs no accelerator.
EXAMPLES = [
    pytest.param(code, id=f"{page.name}-{index}", marks=[pytest.mark.real_model] * ("SmolLM2" in code))
    for page in PAGES
    if page.name != "serve.md"  # the server's tests run that one
    for index, code in enumerate(
        re.findall(r"```python\n((?:from|import) .*?)```", page.read_text(), re.DOTALL)
    )
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_runs(code):
    exec(code, names := {})
    for name in names:
        if name.startswith("test_"):
            names[name]()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_commands_parse_and_the_scripts_exist(page):
    text, commands = page.read_text(), typer.main.get_command(app).commands
    for line in re.findall(r"^(?:\$ )?(?:ascend-llm|scripts/run) (.*)", text, re.MULTILINE):
        name, *arguments = shlex.split(line, comments=True)
        commands[name].make_context(name, arguments)  # raises for an unknown option or a bad value
    for path in re.findall(r"\b(?:scripts|tests|data)/[\w./-]*\w", text):
        assert (ROOT / path).exists(), path


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings}
