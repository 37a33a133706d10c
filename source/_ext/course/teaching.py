"""The parts that guide a reader through a lesson: objectives, questions, answers and hints."""

import re
from collections.abc import Iterator

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.transforms import SphinxTransform
from sphinx.util.docutils import SphinxDirective

from .lessons import Lesson

BOX_TITLES = {"objectives": "Learning objectives", "prerequisites": "Before you start"}
# Each part that a lesson with objectives must have, and the pattern that finds it in the prose.
REQUIRED_PARTS = {
    "a '.. prerequisites::' directive": r"^\.\. prerequisites::",
    "a '.. predict::' directive": r"^\.\. predict::",
    "a section named Recap": r"^Recap\n-+$",
    "a '.. question::' directive": r"^\.\. question::",
}
EXERCISE_OPTIONS = re.compile(r"^\.\. exercise::.*((?:\n +:.*)*)", re.MULTILINE)


def raw(html: str) -> nodes.raw:
    return nodes.raw("", html, format="html")


def with_class(node: nodes.Node | None, name: str) -> list[nodes.container]:
    found = node.findall(nodes.container) if node else []
    return [container for container in found if name in container["classes"]]


def fold(node: nodes.Element, kind: str, summary: str) -> None:
    opening = raw(f'<details class="{kind}"><summary>{summary}</summary>')
    node.parent.replace(node, [opening, node, raw("</details>")])


class Box(SphinxDirective):
    """``objectives`` and ``prerequisites``."""

    has_content = True

    def run(self) -> list[nodes.Node]:
        self.assert_has_content()
        title = nodes.title("", BOX_TITLES[self.name])
        return [nodes.admonition("", title, *self.parse_content_to_nodes(), classes=[self.name])]


class Question(SphinxDirective):
    """``predict`` and ``question``."""

    has_content = True

    def run(self) -> list[nodes.Node]:
        label = "Predict"
        if self.name == "question":
            label = f"Question {self.env.new_serialno('question') + 1}"
        title = nodes.paragraph("", label, classes=["question-title"])
        node = nodes.container("", title, *self.parse_content_to_nodes(), classes=["question"])
        if self.name == "predict":
            node["classes"].append("prediction")  # predictions.js hides its result
        if not with_class(node, "answer-body"):
            raise self.error(f"Indent an '.. answer::' directive inside this {self.name}.")
        return [node]


class Folded(SphinxDirective):
    """``answer`` and ``hint``. ``FoldAnswersAndHints`` folds them."""

    has_content = True

    def run(self) -> list[nodes.Node]:
        self.assert_has_content()
        return [nodes.container("", *self.parse_content_to_nodes(), classes=[f"{self.name}-body"])]


class FoldAnswersAndHints(SphinxTransform):
    """Each hint goes inside the one before it, so that they unfold one at a time with no script."""

    default_priority = 395

    def apply(self) -> None:
        for answer in with_class(self.document, "answer-body"):
            fold(answer, "answer", "Answer")
        chains: list[list[nodes.container]] = []
        for hint in with_class(self.document, "hint-body"):
            if chains and chains[-1][-1] is hint.previous_sibling():
                chains[-1].append(hint)
            else:
                chains.append([hint])
        for chain in chains:
            for outer, inner in zip(chain, chain[1:], strict=False):
                inner.parent.remove(inner)
                outer.append(inner)
            for number, hint in enumerate(chain, 1):
                fold(hint, "hint", f"Hint {number} of {len(chain)}" if chain[1:] else "Hint")


def faults(lesson: Lesson) -> Iterator[tuple[int, str]]:
    """What a lesson that states its objectives still lacks, each with a line of its script."""
    cells = [cell for cell in lesson.cells if not cell.is_code]
    if ".. objectives::" not in lesson.prose:
        return
    for part, pattern in REQUIRED_PARTS.items():
        if not re.search(pattern, lesson.prose, re.MULTILINE):
            yield 1, f"a lesson with objectives also needs {part}"
    for cell in cells:
        for options in EXERCISE_OPTIONS.findall(cell.source):
            if ":difficulty:" not in options or ":minutes:" not in options:
                yield cell.line, "this exercise needs the options :difficulty: and :minutes:"


def setup(app: Sphinx) -> None:
    for name in BOX_TITLES:
        app.add_directive(name, Box)
    app.add_directive("predict", Question)
    app.add_directive("question", Question)
    app.add_directive("answer", Folded)
    app.add_directive("hint", Folded, override=True)  # docutils has an admonition of this name
    app.add_transform(FoldAnswersAndHints)
