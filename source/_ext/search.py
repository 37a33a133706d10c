"""Write what ``_static/search.js`` searches: an entry for each section, definition and table row.

MiniSearch indexes them in the browser. ``source/search_terms.toml`` adds the words that readers use
and pages do not, and each setting also answers to its names in other libraries.
"""

import json
import tomllib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from bs4 import BeautifulSoup, Tag
from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment
from sphinx.util import logging

from rlfleet.training.other_libraries import equivalents

logger = logging.getLogger(__name__)
TERMS = "search_terms.toml"
# Solutions would give answers away, and the landing page's lists repeat the other pages.
LEFT_OUT = (
    ".headerlink, .lesson-bar, .lesson-footer, .lesson-status, details, script, svg, "
    ".part, .page-list, .flag, .toctree-wrapper"
)


def words(*elements: Tag) -> str:
    return " ".join(" ".join(element.get_text() for element in elements).split())


def entry(anchor: str, title: str, names: list[str], *content: Tag) -> dict[str, Any]:
    """``names`` are what the entry is called. Code counts for less, and is seldom an excerpt."""
    code = words(*(block.extract() for part in content for block in part.select("pre")))
    return {"anchor": anchor, "title": title, "names": names, "text": words(*content), "code": code}


def entries_of(body: str) -> list[dict[str, Any]]:
    """The page's own entry comes first. Inner parts are taken first, so none is in two entries."""
    soup = BeautifulSoup(body, "html.parser")
    for element in soup.select(LEFT_OUT):
        element.extract()
    for formula in soup.select(".math"):
        formula.replace_with("…")
    parts = soup.select("section[id], dt[id], tr[id]")
    return [read_part(part) for part in reversed(parts)][::-1]


def read_part(part: Tag) -> dict[str, Any]:
    anchor = str(part["id"])
    if part.name == "section":
        title = words(part.extract().find(["h1", "h2", "h3", "h4", "h5", "h6"]).extract())
        return entry(anchor, title, [title], part)
    if part.name == "tr":
        first, *rest = part.extract().find_all(["td", "th"])
        for cell in rest[:-1]:
            cell.append(" ·")
        return entry(anchor, words(first), [words(code) for code in first.select("code")], *rest)
    meaning = part.find_next_sibling("dd")
    names = [words(name) for name in part.select(".sig-name")] or [words(part)]
    title = words(part)
    if "py" in part.get_attribute_list("class"):
        title, names = anchor, [*names, anchor, ".".join(anchor.split(".")[-2:])]
    part.extract()
    return entry(anchor, title, names, *([meaning.extract()] if meaning else []))


def stored(app: Sphinx, docname: str) -> Path:
    """Sphinx writes only the pages that changed, so each page's entries are kept."""
    return Path(app.doctreedir, "search", f"{docname}.json")


def find_unread(app: Sphinx, env: BuildEnvironment, *docs: set[str]) -> list[str]:
    def fresh(path: Path) -> bool:
        return path.exists() and path.stat().st_mtime >= Path(__file__).stat().st_mtime

    return [docname for docname in env.found_docs if not fresh(stored(app, docname))]


def read_page(app: Sphinx, docname: str, template: str, context: dict[str, Any], _: object) -> None:
    if docname in app.env.found_docs:
        path = stored(app, docname)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(entries_of(context["body"])), encoding="utf-8")


def add_terms(pages: dict[str, list[dict[str, Any]]], terms: dict[str, Any]) -> Iterator[str]:
    """Give each entry its terms, and yield what is wrong with the table."""
    targets = {}
    for docname, entries in pages.items():
        for one in entries:
            name = PurePosixPath(docname).name
            targets.setdefault(name, one)
            targets[f"{name}#{one['anchor']}"] = one
    for target, phrases in terms.items():
        if target not in targets:
            yield f"there is no page or anchor {target!r}"
        elif not (isinstance(phrases, list) and all(isinstance(one, str) for one in phrases)):
            yield f"{target!r} needs a list of phrases"
        else:
            targets[target]["terms"] = phrases


def add_other_names(settings: list[dict[str, Any]]) -> None:
    """A name that is also one of our own settings is left to lead there."""
    entries = {one["anchor"].removeprefix("setting-"): one for one in settings}
    for name in equivalents():
        if name.ours in entries and name.theirs not in entries:
            entries[name.ours]["names"].append(name.theirs)


def write_index(app: Sphinx, error: Exception | None) -> None:
    if error:
        return
    pages = {
        docname: json.loads(stored(app, docname).read_text(encoding="utf-8"))
        for docname in sorted(app.env.found_docs)
    }
    add_other_names(pages.get("reference/settings", []))
    path = Path(app.srcdir, TERMS)
    try:
        faults = list(add_terms(pages, tomllib.loads(path.read_text(encoding="utf-8"))))
    except tomllib.TOMLDecodeError as fault:
        faults = [str(fault)]
    for fault in faults:
        logger.warning("%s: %s", path, fault, type="ref")
    # A script and not JSON, which a page under file:// may not fetch.
    index = f"const SEARCH_PAGES = {json.dumps(pages, separators=(',', ':'))};\n"
    Path(app.outdir, "search-entries.js").write_text(index, encoding="utf-8")


def setup(app: Sphinx) -> dict[str, Any]:
    app.connect("env-get-outdated", find_unread)
    app.connect("html-page-context", read_page)
    app.connect("build-finished", write_index)
    return {"parallel_read_safe": True}
