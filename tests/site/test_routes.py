"""The routes of the landing page, and what each lesson needs."""

import runpy

import pytest
from course.lessons import read_lesson
from course.pages import Page, times
from course.routes import faults, needs, stops

PARTS = {"part": ["a", "b", "c"]}


def lesson(folder, name, prerequisites="Nothing.", rest=""):
    path = folder / "part" / f"{name}.py"
    path.parent.mkdir(exist_ok=True)
    opening = f".. prerequisites::\n\n   {prerequisites}\n\nYou need not read :lesson:`later`."
    path.write_text(f'"""\nTitle\n=====\n\nSummary.\n\n{opening}\n"""\n{rest}')
    return read_lesson(path)


@pytest.mark.parametrize(
    ("words", "needed"),
    [
        ("You need :lesson:`a`, and\n   sums from :lesson:`the second <b>`.", ["a", "b"]),
        ("You should know sums. You also need :lesson:`b`.", ["b"]),
        ("This lesson continues :lesson:`a`. It helps to have read :lesson:`b`.", ["a"]),
        ("You do not need :lesson:`a`. :lesson:`b` says more.", []),
        ("You need the earlier lessons of this part.", ["a", "b"]),
    ],
)
def test_a_lesson_needs_what_it_requires_and_not_what_it_mentions(tmp_path, words, needed):
    assert needs(lesson(tmp_path, "c", words), PARTS) == needed


def test_a_whole_part_adds_the_lessons_that_the_route_has_not_visited():
    assert stops(["b", "part/*"], PARTS) == ["b", "a", "c"]


def test_a_route_may_not_skip_or_postpone_a_needed_lesson_or_name_an_unknown_one(tmp_path):
    lessons = {"a": lesson(tmp_path, "a"), "b": lesson(tmp_path, "b", "You need :lesson:`a`.")}
    assert list(faults(["a", "b"], lessons, PARTS)) == []
    for route, words in [(["b"], "a before b"), (["b", "a"], "a before b"), (["x/*"], "'x/*'")]:
        (fault,) = faults(route, lessons, PARTS)
        assert words in fault


def test_the_hours_of_a_route_add_up_its_reading_and_its_exercises(tmp_path):
    rest = "# %%\n" + "# word\n" * 4400 + "#\n# .. exercise::\n#    :minutes: 45\n"
    page = Page(lesson(tmp_path, "a", rest=rest), None, 1)
    assert times([page, page]) == ("1 h", "2.5 h")


def test_the_weekend_route_ends_with_the_capstone(root):
    conf = runpy.run_path(str(root / "conf.py"))
    route = stops(conf["course_routes"]["I have one weekend"], conf["course_parts"])
    assert route[-1] == "debugging_challenge"
