"""Read the course from ``tutorials/``: its parts, their lessons, and each lesson's cells."""

import ast
import math
import re
from dataclasses import dataclass
from pathlib import Path

from .private_gallery import split

ALT = re.compile(r"^[ \t]*# alt:(.*\n(?:[ \t]*#  +\S.*\n)*)", re.MULTILINE)
THUMBNAIL = re.compile(r"^[ \t]*# thumbnail[ \t]*\n", re.MULTILINE)
FOLD = re.compile(r"^# fold:(.*)\n", re.MULTILINE)
REQUIRES = re.compile(r"^# requires:(.*)\n", re.MULTILINE)
DATA = re.compile(r"^\.\. interactive::.*\n\s+:data: *(\w+)", re.MULTILINE)
OPENING = re.compile(r"\s*(?:=+\n)?(.+)\n=+\n+(?:\.\. .*\n+)*((?:.+\n?)+)")
# Rough times for a reader who is new to the subject, and works through the page.
SECONDS_PER_WORD = 0.4
SECONDS_PER_CODE_LINE = 6
SECONDS_PER_FIGURE = 30
SECONDS_IN_PROSE = {
    ":math:`": 2,
    ".. math::": 60,
    ".. diagram::": SECONDS_PER_FIGURE,
    ".. predict::": 60,
    ".. question::": 60,
}
EXERCISE_MINUTES = re.compile(r"^ +:minutes: *(\d+)", re.MULTILINE)


class LessonError(Exception):
    """An author's mistake. The message starts with their file, and its line if there is one."""


@dataclass
class Cell:
    """A block of prose or code. ``text`` is what readers see; ``source`` is what runs."""

    is_code: bool
    source: str
    line: int
    data: str | None = None  # the variable that the next cell's interactive figure shows

    @property
    def text(self) -> str:
        if not self.is_code:
            return self.source
        shown = self.source + "\n"
        for comment in (ALT, THUMBNAIL, FOLD, REQUIRES):
            shown = comment.sub("", shown)
        return shown.strip("\n")

    @property
    def alts(self) -> list[str]:
        found = ALT.findall(self.source + "\n")
        return [" ".join(re.sub(r"\n[ \t]*#", " ", alt).split()) for alt in found]

    @property
    def fold_label(self) -> str | None:
        """The one line that stands for this cell's code, if the code is folded."""
        found = FOLD.search(self.source + "\n")
        return found[1].strip() if found else None

    @property
    def is_thumbnail(self) -> bool:
        return bool(THUMBNAIL.search(self.source + "\n"))


@dataclass
class Lesson:
    path: Path
    title: str
    summary: str
    cells: list[Cell]
    requires: list[str]

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def docname(self) -> str:
        return f"tutorials/{self.path.parent.name}/{self.name}"

    @property
    def code(self) -> list[Cell]:
        return [cell for cell in self.cells if cell.is_code]

    @property
    def prose(self) -> str:
        return "\n".join(cell.source for cell in self.cells if not cell.is_code)

    @property
    def exercise_minutes(self) -> int:
        return sum(map(int, EXERCISE_MINUTES.findall(self.prose)))

    def reading_minutes(self, skipped: list[Cell]) -> int:
        """The time for the prose, the figures, and code that is not folded or in ``skipped``."""
        shown = [cell for cell in self.code if not cell.fold_label and cell not in skipped]
        lines = sum(bool(line.strip()) for cell in shown for line in cell.text.splitlines())
        seconds = SECONDS_PER_WORD * len(re.findall(r"\S*\w\S*", self.prose))
        seconds += SECONDS_PER_CODE_LINE * lines
        seconds += SECONDS_PER_FIGURE * sum(len(cell.alts) for cell in self.code)
        seconds += sum(each * self.prose.count(mark) for mark, each in SECONDS_IN_PROSE.items())
        return math.ceil(seconds / 60)


@dataclass
class Part:
    title: str
    summary: str
    lessons: list[Lesson]


def title_and_summary(text: str, path: Path) -> tuple[str, str]:
    opening = OPENING.match(text)
    if not opening:
        raise LessonError(f"{path}:1: open with a title underlined by '=', then a paragraph.")
    return opening[1].strip(), " ".join(opening[2].split())


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise LessonError(f"{path}:{line}: this is not UTF-8. Save the file as UTF-8.") from None


def read_lesson(path: Path) -> Lesson:
    text = read_text(path)
    try:
        docstring = ast.get_docstring(ast.parse(text.encode()))
    except SyntaxError as error:
        line = (error.text or "").rstrip()
        raise LessonError(f"{path}:{error.lineno}: SyntaxError: {error.msg}\n{line}") from None
    if not docstring:
        raise LessonError(f"{path}:1: open with a docstring that holds a title and a paragraph.")
    cells = [Cell(*cell) for cell in split(path)]
    for cell in cells:
        if not cell.is_code and re.search(r"^fold:", cell.source, re.MULTILINE):
            raise LessonError(
                f"{path}:{cell.line}: '# fold:' is part of this cell's prose. Put a blank line "
                "before it, so that it belongs to the code."
            )
        if cell.is_code and cell.fold_label == "":
            raise LessonError(
                f"{path}:{cell.line}: '# fold:' needs a label that says what it hides."
            )
    for before, cell in zip(cells, cells[1:], strict=False):
        if not cell.is_code and (wanted := DATA.search(cell.source)):
            before.data = wanted[1]
    listed = " ".join(REQUIRES.findall(text))
    requires = listed.replace(",", " ").split()
    return Lesson(path, *title_and_summary(cells[0].source, path), cells, requires)


def read_part(folder: Path, names: list[str]) -> Part:
    header = folder / "GALLERY_HEADER.rst"
    if not header.is_file():
        raise LessonError(
            f"{header}: this file is missing. Each part in conf.py's course_parts needs one: a "
            "title underlined by '=', then a paragraph for the landing page."
        )
    lessons = [read_lesson(folder / f"{name}.py") for name in names]
    return Part(*title_and_summary(read_text(header), header), lessons)
