"""The routes of the landing page: the lessons for one goal, in an order that skips nothing."""

import re
from collections.abc import Iterator

from .lessons import Lesson

PREREQUISITES = re.compile(r"^\.\. prerequisites::(.*\n(?:(?: .*)?\n)*)", re.MULTILINE)
REQUIREMENT = re.compile(r"You (also )?(need|should)\b|This lesson continues")
LINK = re.compile(r":lesson:`(?:[^`<]*<)?(\w+)>?`")
WHOLE_PART = "the earlier lessons of this part"


def needs(lesson: Lesson, parts: dict[str, list[str]]) -> list[str]:
    """The lessons that its prerequisites require, as opposed to those that they only mention."""
    found = PREREQUISITES.search(lesson.cells[0].source + "\n")
    sentences = " ".join(found[1].split()).split(". ") if found else []
    required = " ".join(filter(REQUIREMENT.match, sentences))
    names = LINK.findall(required)
    if WHOLE_PART in required:
        part = parts[lesson.path.parent.name]
        names += part[: part.index(lesson.name)]
    return names


def stops(route: list[str], parts: dict[str, list[str]]) -> list[str]:
    """A route's lessons. ``part/*`` stands for those of that part that it has not yet visited."""
    whole_parts = {f"{part}/*": names for part, names in parts.items()}
    return list(dict.fromkeys(name for entry in route for name in whole_parts.get(entry, [entry])))


def faults(
    names: list[str], lessons: dict[str, Lesson], parts: dict[str, list[str]]
) -> Iterator[str]:
    for index, name in enumerate(names):
        if name not in lessons:
            yield f"names {name!r}, which is neither a lesson nor a part followed by '/*'"
            continue
        for need in needs(lessons[name], parts):
            if need not in names[:index]:
                yield f"must visit {need} before {name}, whose prerequisites require it"
