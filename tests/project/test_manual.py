"""The manual's snippets and the docstrings' examples run, and its table of bounds is the tests' own."""

import doctest
import importlib
import pkgutil
import re

import numpy as np
import pytest
from children import ROOT, python
from conftest import need, need_engine

import tilewise as tw
from tilewise.primitives.scalar.functions.catalogue import BINARY, UNARY

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SNIPPET = re.compile(r"(?:<!-- needs: (\w+) -->\n)?```python\n(.*?)```", re.DOTALL)


def scripts():
    """A page's snippets continue one another, apart from those that need another engine."""
    for page in PAGES:
        by_engine = {}
        for kind, code in SNIPPET.findall(page.read_text(encoding="utf-8")):
            by_engine.setdefault(kind or "cpu", []).append(code)
        for kind, parts in by_engine.items():
            yield pytest.param(kind, "\n".join(parts), id=f"{page.stem}-{kind}")


def run_as_file(script, folder):
    """Run a script from a file, since `jit` compiles only a function whose source it can read."""
    path = folder / "snippet.py"
    path.write_text(script, encoding="utf-8")
    python(path, cwd=ROOT)


@pytest.mark.parametrize(("kind", "script"), list(scripts()))
def test_snippets_run(kind, script, tmp_path):
    need_engine(kind)
    if re.search(r"^import .*torch", script, re.MULTILINE):
        need("torch")
    run_as_file(script, tmp_path)


def test_the_first_example_needs_no_optional_library(tmp_path):
    (_, example), *_ = SNIPPET.findall(PAGES[0].read_text(encoding="utf-8"))
    optional = ["torch", "scipy", "jax", "cupy", "pyopencl", "cuda", "PIL"]
    run_as_file(f"import sys; sys.modules.update(dict.fromkeys({optional}))\n{example}", tmp_path)


def test_the_architecture_page_shows_what_is_printed(capsys):
    page, scope = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8"), {}
    walkthrough = page[: page.index("## The folders")]
    for _, code in SNIPPET.findall(walkthrough):
        exec(code, scope)
    shown = re.findall(r"```text\n(.*?)```", walkthrough, re.DOTALL)
    assert len(shown) == 2 and capsys.readouterr().out == "".join(shown)


def test_docstring_examples_run():
    sources = []
    for info in pkgutil.walk_packages(tw.__path__, "tilewise."):
        path = ROOT.joinpath(*info.name.split(".")).with_suffix(".py")
        if not info.ispkg and ">>>" in (text := path.read_text(encoding="utf-8")):
            sources.append((importlib.import_module(info.name), text))
    runner = doctest.DocTestRunner()
    for module, text in sources:
        for docstring in re.findall(r'"""(.*?)"""', text, re.DOTALL):
            runner.run(
                doctest.DocTestParser().get_doctest(
                    docstring, vars(module) | {"np": np}, module.__name__, None, 0
                )
            )
    assert runner.tries > 15 and not runner.failures


def spelled(bound):
    if bound.relative:
        return f"`{bound.relative:g} * abs(exact) + {bound.absolute:g}`"
    return {0: "exact", 0.5: "correctly rounded"}.get(bound.ulps, f"{bound.ulps} ULP")


def bounds_table(functions):
    groups = {}
    for name, row in functions.items():
        groups.setdefault(row.bound, []).append(f"`{name}`")
    rows = [
        f"| {', '.join(names)} | {spelled(f32)} | {spelled(f64)} |" for (f32, f64), names in groups.items()
    ]
    return "\n".join(["| functions | f32 | f64 |", "|---|---|---|", *rows])


@pytest.mark.parametrize("functions", [UNARY, BINARY], ids=["eltwise", "binary"])
def test_the_manual_states_the_bounds_that_are_tested(functions):
    table = bounds_table(functions)
    assert table in (ROOT / "docs" / "numerics.md").read_text(encoding="utf-8"), table


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, heading in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not heading or heading in anchors(target), f"{path}#{heading}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_files_that_are_named_exist(page):
    folders = "memory|primitives|engines|tilewise|tests|examples|benchmarks"
    paths = re.findall(rf"`((?:{folders})/[\w/.]*)`", page.read_text(encoding="utf-8"))
    assert [path for path in paths if not (ROOT / path).exists()] == []
