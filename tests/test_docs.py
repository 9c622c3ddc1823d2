"""The README and the manual: their Python blocks run, their links lead somewhere, and the API page is the code's."""

import doctest
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import stp

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
FENCED = re.compile(r"^```.*?^```$", re.MULTILINE | re.DOTALL)


def prose(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def links(page):
    """The file and the anchor of each relative link or picture."""
    targets = re.findall(r"\]\((?!https?://)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`]*`", "", prose(page)))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in targets]


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def listed():
    """The API page's signature for each name."""
    return dict(re.findall(r"^\| `(stp\.[\w.]+)(.*?)` \|", prose(ROOT / "docs" / "api.md"), re.MULTILINE))


def signature(value):
    if not callable(value) or inspect.isabstract(value):
        return ""
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(value).parameters.values()]
    return str(inspect.Signature(parameters)).replace("'", '"')


@pytest.mark.parametrize(
    "page", [page for page in PAGES if b"```python" in page.read_bytes()], ids=lambda page: page.name
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    """The blocks of a page share their names."""
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    blocks = list(BLOCK.finditer(text))
    assert len(blocks) == text.count("```python")
    for block in blocks:
        line = text.count("\n", 0, block.start(1))
        if block[1].startswith(">>>"):
            session = doctest.DocTestParser().get_doctest(block[1], names, page.name, str(page), line)
            assert not doctest.DocTestRunner(verbose=False).run(session, clear_globs=False).failed
            names = session.globs
        else:
            exec(compile("\n" * line + block[1], page, "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = [
        (path, anchor) for path, anchor in links(page) if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert not broken


def test_the_readme_links_to_every_page():
    readme = ROOT / "README.md"
    assert {page.resolve() for page in PAGES if page != readme} <= {path for path, _ in links(readme)}


def test_the_api_page_lists_every_public_name():
    public = {
        *(f"stp.{name}" for name in stp._HOMES),  # unlike `__all__`, this has the names that need an extra
        *(f"stp.descriptors.{name}" for name in stp.descriptors.__all__),
        *(f"stp.testing.{name}" for name in vars(stp.testing) if name.startswith("assert_")),
    }
    assert not public - listed().keys()


def test_the_api_page_has_the_present_signatures():
    assert listed() == {name: signature(pkgutil.resolve_name(name.replace(".", ":", 1))) for name in listed()}
