"""Write the reStructuredText of a lesson's page, and the generated parts of other pages."""

import tomllib
from dataclasses import dataclass
from pathlib import Path
from textwrap import indent
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from .addresses import Addresses
from .exercises import roles
from .lessons import Cell, Lesson, LessonError, Part
from .results import Result

TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).parents[2] / "_templates"),
    autoescape=True,
    undefined=StrictUndefined,
)


@dataclass
class Page:
    lesson: Lesson
    result: Result | None
    number: int

    @property
    def reading_minutes(self) -> int:
        """Exercises state their own time, so their code does not count."""
        return self.lesson.reading_minutes([cell for cell, role in roles(self.lesson) if role])

    def figures(self, index: int) -> list[dict[str, Any]]:
        """The figures of one code cell, each with its alt text and its path in the site."""
        if not self.result:
            return []
        cell, figures = self.lesson.code[index], self.result.cells[index]["figures"]
        if len(cell.alts) != len(figures):
            raise LessonError(
                f"{self.lesson.path}:{cell.line}: this cell draws {len(figures)} figure(s) and has "
                f"{len(cell.alts)} '# alt:' comment(s). Give each figure one."
            )
        return [
            figure | {"alt": alt, "path": f"_images/{self.lesson.name}/{figure['stem']}"}
            for figure, alt in zip(figures, cell.alts, strict=True)
        ]

    @property
    def all_figures(self) -> list[dict[str, Any]]:
        """Every figure, with the chosen thumbnail first."""
        code = self.lesson.code
        order = sorted(range(len(code)), key=lambda index: not code[index].is_thumbnail)
        return [figure for index in order for figure in self.figures(index)]


def directive(head: str, body: str) -> str:
    return f"\n.. {head}\n\n{indent(body.strip(chr(10)), '   ')}\n\n"


def html(macro: str, *arguments: Any) -> str:
    markup = getattr(TEMPLATES.get_template("course.html").module, macro)(*arguments)
    return directive("raw:: html", str(markup).strip())


def cell_rst(page: Page, cell: Cell, index: int) -> str:
    body = directive("code-block:: python", cell.text) if cell.text else ""
    if not page.result:
        return directive("container:: cell not-run", body) if body else ""
    shown = page.result.cells[index]
    if output := shown["output"].strip():
        body += directive("container:: cell-output", output)
    if figures := page.figures(index):
        body += directive("container:: cell-figures", html("figures", figures, "../../"))
    if shown["data"]:
        # Escaped so that no string in the data can end the script element.
        data = shown["data"].replace("<", "\\u003c")
        script = f'<script type="application/json">{data}</script>'
        body += directive("container:: cell-data", directive("raw:: html", script))
    return directive("container:: cell" + (" printed" if output else ""), body) if body else ""


def lesson_rst(page: Page, addresses: Addresses, wheel: str) -> str:
    lesson = page.lesson
    opening = lesson.cells[0].source
    heading_ends = opening.index("\n", opening.index(lesson.title) + len(lesson.title) + 1)
    bar = html("lesson_bar", page, addresses, wheel)
    parts = [opening[:heading_ends], bar, opening[heading_ends:]]
    index = 0
    for cell in lesson.cells[1:]:
        parts.append(cell_rst(page, cell, index) if cell.is_code else cell.text)
        index += cell.is_code
    return "\n\n".join([*parts, html("lesson_footer", page)])


def toctree(caption: str, docnames: list[str]) -> str:
    head = f"toctree::\n   :hidden:\n   :caption: {caption}"
    return directive(head, "\n".join(docnames)) if docnames else ""


def hours(minutes: int) -> str:
    """To the nearest half hour."""
    return f"{max(round(minutes / 30), 1) / 2:g} h"


def times(pages: list[Page]) -> tuple[str, str]:
    """How long these lessons take to read, and how long with their exercises."""
    reading = sum(page.reading_minutes for page in pages)
    return hours(reading), hours(reading + sum(page.lesson.exercise_minutes for page in pages))


def routes_rst(routes: dict[str, list[Page]]) -> str:
    return "".join(html("route", goal, pages, *times(pages)) for goal, pages in routes.items())


def path_rst(parts: list[Part], pages: dict[str, Page]) -> str:
    """One section a part, with a card for each of its lessons."""
    reading, working = times(list(pages.values()))
    text = f"The {len(pages)} lessons take about {reading} to read, or {working} with exercises.\n"
    for part in (part for part in parts if part.lessons):
        cards = "".join(
            directive(
                "container:: lesson-card",
                html("thumbnail", pages[lesson.name])
                + directive("container:: card-heading", f":lesson:`{lesson.name}`")
                + directive("container:: card-summary", lesson.summary),
            )
            for lesson in part.lessons
        )
        heading = directive(
            "container:: part-heading",
            f".. rubric:: {part.title}\n   :heading-level: 3\n\n{part.summary}",
        )
        text += directive("container:: part", heading + directive("container:: cards", cards))
        text += toctree(part.title, [lesson.docname for lesson in part.lessons])
    return text


def reference_rst(docnames: list[str]) -> str:
    links = [f"- :doc:`{docname}`" for docname in docnames] + ["- :ref:`genindex`"]
    return directive("container:: page-list", "\n".join(links)) + toctree("Reference", docnames)


def console(words: str, *commands: str) -> str:
    lines = "\n".join(f"$ {command}" for command in commands)
    return f"{words}\n{directive('code-block:: console', lines)}"


def repository_address(addresses: Addresses) -> tuple[str, str]:
    """The address for a command, and the words that explain it if it is only a placeholder."""
    if addresses.repository:
        return addresses.repository, ""
    return "URL", ", with the repository's address in place of ``URL``"


def install_rst(addresses: Addresses, wheel: str) -> str:
    """The commands that install the package, with only those addresses that this build knows."""
    link = f"this site's `wheel <{wheel}>`__, which the lessons ran on"
    if addresses.site:
        text = console(f"Install {link}:", f"pip install {addresses.package(wheel)}")
    else:
        text = console(f"Download {link}, and install it:", f"pip install {Path(wheel).name}")
    url, note = repository_address(addresses)
    return text + console(f"Or install the latest commit{note}:", f"pip install git+{url}")


def extras_rst(pyproject: Path, addresses: Addresses, wheel: str) -> str:
    project = tomllib.loads(pyproject.read_text(encoding="utf-8"))["project"]
    rows = [
        f"* - ``{name}``\n  - {', '.join(f'``{need}``' for need in needs)}"
        for name, needs in project["optional-dependencies"].items()
    ]
    text = directive("list-table::\n   :header-rows: 1", "\n".join(["* - Extra\n  - Adds", *rows]))
    served = f"rlfleet[ray] @ {addresses.package(wheel)}"
    with_wheel = served if addresses.site else f"{Path(wheel).name}[ray]"
    text += console("Name an extra in brackets. With the wheel:", f'pip install "{with_wheel}"')
    url, note = repository_address(addresses)
    return text + console(f"From the repository{note}:", f'pip install "rlfleet[ray] @ git+{url}"')


def clone_rst(addresses: Addresses) -> str:
    url, note = repository_address(addresses)
    return console(f"Clone the repository{note}:", f"git clone {url} rlfleet", "cd rlfleet")
