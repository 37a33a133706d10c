"""A prediction's result is hidden until the reader asks for it, and is never lost."""

import shutil

import pytest
from test_browser import AXE, SERIOUS
from test_site_build import Course, built  # noqa: F401

PREDICT = "# .. predict::\n#\n#    What will happen?\n#\n#    .. answer:: Something."
LESSON = f'''"""
The second
==========

It has two predictions.
"""

# %%
# The failure
# -----------
{PREDICT}
#
# We set up the experiment.

experiment = 6 * 7

# %%

print(f"first result: {{experiment}}")

# %%
# It was a surprise.
#
# Finding the cause
# -----------------
# The culprit was a sign.
#
# Another idea
# ------------
# This is new material.
#
{PREDICT}

# %%
# What it did
# -----------

print(f"second result: {{experiment + 1}}")

# %%
# Recap
# -----
# That was all.
'''
FIRST = ["first result: 42", "It was a surprise.", "The culprit was a sign."]
SECOND = ["second result: 43"]
ALWAYS = [
    "We set up the experiment.",
    "experiment = 6 * 7",
    "This is new material.",
    "That was all.",
]


@pytest.fixture(scope="module")
def lesson(built, tmp_path_factory):  # noqa: F811
    course = Course(shutil.copytree(built.folder, tmp_path_factory.mktemp("predict") / "course"))
    course.second.write_text(LESSON)
    assert course.build("course_page=second"), course.log
    return (course.site / "tutorials/start/second.html").as_uri()


@pytest.fixture
def reader(browser):
    """A tab of someone who has not been here before."""
    with browser.new_context(reduced_motion="reduce") as context:
        yield context.new_page()


def results_shown(page):
    text = page.locator("article").inner_text()
    assert [words for words in ALWAYS if words not in text] == []
    return [words for words in FIRST + SECOND if words in text]


def test_a_result_and_its_explanation_show_when_asked_for_by_keyboard(reader, lesson):
    reader.goto(lesson)
    assert results_shown(reader) == []
    reader.evaluate(AXE)
    assert reader.evaluate(SERIOUS) == []
    reader.get_by_role("button", name="Show the result").first.press("Enter")
    assert results_shown(reader) == FIRST
    reader.reload()
    assert results_shown(reader) == FIRST
    reader.get_by_role("button", name="Hide the result", expanded=True).press("Space")
    assert results_shown(reader) == []


def test_opening_an_answer_shows_its_result(reader, lesson):
    reader.goto(lesson)
    reader.locator(".answer summary").last.press("Enter")
    reader.get_by_role("button", name="Hide the result").wait_for()
    assert results_shown(reader) == SECOND


def test_one_switch_shows_every_result_and_is_remembered(reader, lesson):
    reader.goto(lesson)
    reader.get_by_role("switch").press("Space")
    assert results_shown(reader) == FIRST + SECOND
    later = reader.context.new_page()
    later.goto(lesson)
    assert results_shown(later) == FIRST + SECOND
    later.get_by_role("switch").press("Space")
    assert results_shown(later) == []


@pytest.mark.parametrize(
    ("ending", "shown"),
    [
        ("#the-failure", FIRST),
        ("#finding-the-cause", FIRST),
        ("#what-it-did", SECOND),
        ("#recap", []),
        ("?highlight=culprit", FIRST + SECOND),
    ],
)
def test_arriving_at_a_section_shows_the_results_in_it(reader, lesson, ending, shown):
    reader.goto(lesson + ending)
    assert results_shown(reader) == shown


@pytest.mark.parametrize("fragment", ["#finding-the-cause", "#:~:text=The%20culprit"])
def test_the_browser_opens_a_result_when_it_finds_something_there(reader, lesson, fragment):
    """A text fragment is searched for as the browser's find searches."""
    reader.goto(lesson)
    reader.goto(lesson + fragment)
    reader.get_by_role("button", name="Hide the result").wait_for()
    assert results_shown(reader) == FIRST


def test_printing_shows_every_result_and_answer(reader, lesson):
    reader.goto(lesson)
    reader.emulate_media(media="print")
    assert results_shown(reader) == FIRST + SECOND
    text = reader.locator("article").inner_text()
    assert "Something." in text and "Show the result" not in text


def test_without_javascript_every_result_shows(browser, lesson):
    with browser.new_context(java_script_enabled=False) as context:
        page = context.new_page()
        page.goto(lesson)
        assert results_shown(page) == FIRST + SECOND


def test_no_lesson_shows_a_result_under_a_closed_answer(reader, site, lesson_name):
    reader.route("**/mathjax/**", lambda route: route.abort())  # it is slow, and no part of this
    reader.goto((site / lesson_name).as_uri(), wait_until="domcontentloaded")
    in_view = """() => [...document.querySelectorAll(".prediction")].flatMap((prediction) =>
        [...prediction.parentElement.querySelectorAll(".cell-output pre, .computed img")]
            .filter((e) => prediction.compareDocumentPosition(e) & Node.DOCUMENT_POSITION_FOLLOWING)
            .filter((e) => e.checkVisibility())
            .map((e) => e.outerHTML.slice(0, 160)))"""
    assert reader.evaluate(in_view) == []
