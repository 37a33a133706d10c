"""Make a lesson's notebook from its finished page, so that every role and directive is resolved."""

import base64
import json
import os
import re
from difflib import SequenceMatcher
from importlib import metadata
from io import BytesIO
from pathlib import Path
from typing import Any
from urllib.parse import urljoin, urlsplit

import nbformat
from bs4 import BeautifulSoup, Tag
from markdownify import MarkdownConverter
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook
from PIL import Image

from .addresses import Addresses
from .diagram import Diagram
from .exercises import roles
from .lessons import Lesson, LessonError

BREAK = "\ue000"  # ends a Markdown cell, and marks the place of any code cell that follows
PAGE_ONLY = ".headerlink, .lesson-footer, .lesson-status, .eqno, .only-dark, script"
# JupyterLab folds a cell by its "jupyter" entry, and Colab by "cellView" and a @title line.
FOLDED = {"jupyter": {"source_hidden": True}, "cellView": "form"}


def embedded(png: bytes, alt: str) -> str:
    """An image that needs no file. PNG, since notebook front ends differ on other formats."""
    words = re.sub(r"[\[\]$]", "", alt)
    return f"![{words}](data:image/png;base64,{base64.b64encode(png).decode()})"


class Markdown(MarkdownConverter):
    def __init__(self, page_url: str, page_folder: Path) -> None:
        super().__init__(heading_style="atx", bullets="-", wrap=True, wrap_width=None)
        self.page_url, self.page_folder = page_url, page_folder

    def escape(self, text: str, parent_tags: set[str]) -> str:
        return super().escape(text, parent_tags).replace("$", r"\$").replace("<", "&lt;")

    def convert_a(self, el: Tag, text: str, parent_tags: set[str]) -> str:
        url = urljoin(self.page_url, str(el.get("href", "")))
        if "_noformat" in parent_tags:
            return text
        if urlsplit(url).scheme:
            return f"[{text}]({url.replace('(', '%28').replace(')', '%29')})"
        # With no site to point at, a page's title is set off as a title.
        return f"*{text}*" if el.select_one(".doc") else text

    def convert_span(self, el: Tag, text: str, parent_tags: set[str]) -> str:
        if "math" not in el.get_attribute_list("class"):
            return text
        tex = " ".join(el.get_text()[2:-2].split())
        return "$" + (tex.replace("|", r"\vert ") if "table" in parent_tags else tex) + "$"

    def convert_div(self, el: Tag, text: str, parent_tags: set[str]) -> str:
        classes = el.get_attribute_list("class")
        if "math" in classes:
            tex = re.sub(r"\n\s*\n", "\n", el.get_text().strip()[2:-2].strip())
            return f"\n\n$$\n{tex}\n$$\n\n"
        if "admonition" in classes:
            return self.convert_blockquote(el, text, parent_tags)
        return f"\n\n{text.strip()}\n\n"

    def convert_p(self, el: Tag, text: str, parent_tags: set[str]) -> str:
        classes = el.get_attribute_list("class")
        if "exercise-title" in classes:
            return f"\n\n### {text.strip()}\n\n"
        if {"admonition-title", "question-title", "rubric"} & set(classes):
            return f"\n\n**{text.strip()}**\n\n"
        return super().convert_p(el, text, parent_tags)

    def convert_dt(self, el: Tag, text: str, parent_tags: set[str]) -> str:
        return f"\n\n**{text.strip()}**\n\n"

    def convert_dd(self, el: Tag, text: str, parent_tags: set[str]) -> str:
        return f"\n\n{text.strip()}\n\n"

    def convert_pre(self, el: Tag, text: str, parent_tags: set[str]) -> str:
        outer = el.find_parent(class_=re.compile("^highlight-"))
        language = re.findall(r"highlight-(\w+)", " ".join(outer["class"]))[0] if outer else ""
        language = {"default": "python", "none": ""}.get(language, language)
        return f"\n\n```{language}\n{el.get_text().strip(chr(10))}\n```\n\n"

    def convert_figure(self, el: Tag, text: str, parent_tags: set[str]) -> str:
        if not el.has_attr("data-spec"):
            return text
        picture = embedded(Diagram(str(el["data-spec"])).png(), str(el.svg["aria-label"]))
        return f"\n\n{picture}\n\n{text.strip()}\n\n"

    def convert_img(self, el: Tag, text: str, parent_tags: set[str]) -> str:
        """A picture that no cell draws, such as a stored curve."""
        png = BytesIO()
        # The page's folder may not exist yet, so the system could not follow ".." out of it.
        with Image.open(os.path.normpath(self.page_folder / str(el["src"]))) as image:
            size = int(el.get("width", image.width)), int(el.get("height", image.height))
            image.resize(size, Image.Resampling.LANCZOS).save(png, "png")
        return f"\n\n{embedded(png.getvalue(), str(el['alt']))}\n\n"

    def convert_svg(self, el: Tag, text: str, parent_tags: set[str]) -> str:
        return ""

    def convert_summary(self, el: Tag, text: str, parent_tags: set[str]) -> str:
        return ""

    def convert_details(self, el: Tag, text: str, parent_tags: set[str]) -> str:
        (kind,) = el.get_attribute_list("class")
        if kind == "check":
            return text
        summary = f"<summary>{el.summary.get_text()}</summary>"
        folded = f"<details>\n{summary}\n\n{text.strip()}\n\n</details>"
        # A solution is text and not a cell, so that Run All cannot answer for the reader.
        return f"\n\n{folded}{BREAK if kind == 'solution' else ''}\n\n"


def module_of(requirement: str) -> str:
    """The module that a requirement provides, such as ``pygame`` for ``pygame-ce``.

    The set-up cell looks for the module, because another distribution may already provide it.
    """
    name = re.split(r"[^\w.-]", requirement)[0]
    files = metadata.files(name) or []
    modules = {file.parts[0] for file in files if file.parts[1:] == ("__init__.py",)}
    modules |= {file.stem for file in files if len(file.parts) == 1 and file.suffix == ".py"}
    # Some distributions also install their tests or examples at the top level.
    return max(sorted(modules), key=lambda module: SequenceMatcher(None, name, module).ratio())


def setup_cells(lesson: Lesson, package: str, version: str) -> list[Any]:
    try:
        needs = {"rlfleet": package} | {module_of(need): need for need in lesson.requires}
    except metadata.PackageNotFoundError as error:
        raise LessonError(
            f"{lesson.path}: '# requires:' names {error.name}, which is not installed. Use its "
            "name on PyPI, and add it to requirements.txt."
        ) from None
    installer = Path(__file__).with_name("install.py").read_text(encoding="utf-8")
    title = "# @title Set-up: run this first\n"
    if not package:
        title += "# If rlfleet is missing, first upload the wheel that this lesson's page offers.\n"
    calls = f"install_missing({json.dumps(needs)}, {json.dumps(version)})"
    if any("matplotlib.animation" in cell.text for cell in lesson.code):
        installer += "\n\n" + Path(__file__).with_name("animations.py").read_text(encoding="utf-8")
        calls = f"show_animations_as_images()\n{calls}"
    source = f"{title}{installer}\n\n{calls}"
    return [new_code_cell(source, metadata=FOLDED)]


def make_notebook(
    lesson: Lesson, body: str, addresses: Addresses, setup: list[Any], site: Path
) -> str:
    soup = BeautifulSoup(body, "html.parser")
    for element in soup.select(PAGE_ONLY):
        element.extract()
    soup.select_one(".lesson-bar").replace_with(soup.select_one(".reading-time").extract())
    shown = [cell for cell in soup.select("div.cell") if cell.select_one(".highlight-python")]
    code: list[Any] = []
    for element, (cell, role) in zip(shown, roles(lesson), strict=True):
        listing = element.select_one(".highlight-python")
        element.clear()
        element.append(listing if role == "solution" else BREAK)
        if role == "check":
            title = "# @title The check: run this, and then your answer below"
            code.append(new_code_cell(f"{title}\n{cell.text}", metadata=FOLDED))
        elif cell.fold_label:
            code.append(new_code_cell(f"# @title {cell.fold_label}\n{cell.text}", metadata=FOLDED))
        else:
            code.append(None if role == "solution" else new_code_cell(cell.text))
    page_url = f"{addresses.site}/{lesson.docname}.html" if addresses.site else ""
    prose = Markdown(page_url, (site / lesson.docname).parent).convert_soup(soup).split(BREAK)

    cells = list(setup)
    for text, after in zip(prose, [*code, None], strict=True):
        cells += [new_markdown_cell(text.strip())] if text.strip() else []
        cells += [after] if after else []
    if report := addresses.report(lesson.docname):
        cells.append(new_markdown_cell(f"[Report a problem with this lesson]({report})"))
    for index, cell in enumerate(cells):
        cell["id"] = f"cell-{index}"
    about = {
        "kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"},
        "language_info": {"name": "python"},
        "colab": {"toc_visible": True},
    }
    return nbformat.writes(new_notebook(cells=cells, metadata=about)) + "\n"
