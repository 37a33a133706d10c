"""Objectives, questions, hints and folded code, from the contributor's example to a reader."""

import shutil
import subprocess
import sys

import nbformat
import pytest
from bs4 import BeautifulSoup
from course.addresses import Addresses
from course.lessons import LessonError
from course.teaching import faults
from test_exercise_form import example_block, lesson_of
from test_site_build import Course, built, edit  # noqa: F401

FIGURE = """
# %%

# fold: Plot the <weights>
# alt: The weights fall towards zero.
import matplotlib.pyplot as plt

plt.plot(weights)
plt.show()

"""


@pytest.fixture(scope="module")
def example(root):
    return example_block(root, ".. objectives::") + FIGURE + example_block(root, "@exercise")


def make_text(course):
    command = [sys.executable, "-m", "scripts.text", "second"]
    return subprocess.run(command, cwd=course.folder, capture_output=True, text=True)


@pytest.fixture(scope="module")
def taught(built, example, tmp_path_factory):  # noqa: F811
    course = Course(shutil.copytree(built.folder, tmp_path_factory.mktemp("teaching") / "course"))
    course.second.write_text(example)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REPO_URL", "https://github.com/owner/name")
        done = make_text(course)
    assert done.returncode == 0, done.stderr
    return course


def test_hints_unfold_one_at_a_time_and_folded_code_still_shows_its_results(taught, browser):
    page = browser.new_page()
    page.goto((taught.site / "tutorials/start/second.html").as_uri())
    page.get_by_role("switch").check()
    for shown in ("Learning objectives", "min to read", "return: 10.0", "Difficulty: easy"):
        assert page.get_by_text(shown).is_visible(), shown
    assert page.locator("figure.computed img.only-light").is_visible()
    for label, hidden in [
        ("Hint 1 of 2", "Hint 2 of 2"),
        ("Hint 2 of 2", "Set the sum of the series"),
        ("Answer", "It approaches"),
        ("Plot the <weights>", "plt.plot(weights)"),
    ]:
        assert page.get_by_text(hidden).is_hidden(), hidden
        page.get_by_text(label, exact=True).first.click()
        assert page.get_by_text(hidden).is_visible(), hidden
    page.close()


def test_the_notebook_folds_answers_hints_and_code(taught):
    cells = nbformat.read(taught.site / "notebooks/second.ipynb", 4).cells
    prose = "\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
    for words in ("min to read", "**Learning objectives**", "**Predict**", "about 5 min"):
        assert words in prose
    summaries = BeautifulSoup(prose, "html.parser").select("summary")
    assert [(one.get_text(), len(one.find_parents("details"))) for one in summaries] == [
        *[("Answer", 1), ("Hint 1 of 2", 1), ("Hint 2 of 2", 2), ("Answer", 1), ("Solution", 1)]
    ]
    (imports,) = [cell for cell in cells if "import numpy" in cell.source]
    assert imports.source == "# @title Imports\nimport numpy as np"
    assert imports.metadata.jupyter.source_hidden and imports.metadata.cellView == "form"


def test_each_page_and_notebook_links_to_a_new_issue(taught, built):  # noqa: F811
    for name in ("tutorials/start/second.html", "install.html", "notebooks/second.ipynb"):
        assert "github.com/owner/name/issues/new?title=" in (taught.site / name).read_text()
        assert "Report a problem with" not in (built.site / name).read_text()
    assert Addresses("https://example.org/o/n").report("a") == "https://example.org/o/n"


def test_the_text_has_prose_visible_code_outputs_and_figures(taught):
    folder = taught.folder / "_build/text/second"
    text = (folder / "second.txt").read_text()
    assert "weights = 0.9 **" in text and "```output\nreturn: 10.0" in text
    assert "[Folded code: Imports]" in text and "import numpy" not in text
    assert "[figure-1.png: The weights fall towards zero.]" in text
    assert (folder / "figure-1.png").read_bytes().startswith(b"\x89PNG")


def test_a_lesson_that_fails_leaves_no_text(taught, tmp_path):
    course = Course(shutil.copytree(taught.folder, tmp_path / "course"))
    edit(course.second, "import numpy as np", "assert False")
    assert make_text(course).returncode
    assert not (course.folder / "_build/text/second").exists()


@pytest.mark.parametrize(
    "part", [".. prerequisites::", ".. predict::", "Recap", ".. question::", ":minutes:"]
)
def test_a_lesson_with_objectives_needs_every_other_part(example, tmp_path, part):
    assert list(faults(lesson_of(example, tmp_path))) == []
    ((_, fault),) = faults(lesson_of(example.replace(part, ":other:"), tmp_path))
    assert part in fault


@pytest.mark.parametrize(
    ("new", "words"), [("\n# fold: Imports", "blank line"), ("\n\n# fold:", "needs a label")]
)
def test_a_fold_that_would_do_nothing_is_refused(example, tmp_path, new, words):
    with pytest.raises(LessonError, match=words):
        lesson_of(example.replace("\n\n# fold: Imports", new), tmp_path)


def test_the_reading_time_counts_prose_maths_and_visible_code_but_not_folded_code(tmp_path):
    def minutes(text):
        return lesson_of(f'"""\nA\n=\n\nB.\n"""\n\n{text}', tmp_path).reading_minutes([])

    code = "x = 1\n" * 100
    assert minutes(code) == minutes("# %%\n" + "# word\n" * 1500) == 11
    assert minutes("# %%\n" + "# .. math:: x\n" * 10) == 11
    assert minutes(f"# fold: Set-up\n{code}") == 1
