"""The reference pages against the package, and the links that lead to them."""

import dataclasses
import io
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
import reference
from bs4 import BeautifulSoup
from course.addresses import Addresses
from course.pages import install_rst
from sphinx.application import Sphinx
from sphinx.util.docutils import docutils_namespace

import rlfleet
from rlfleet.cli.arguments import COMMANDS, parser_for


@cache
def parse(path):
    return BeautifulSoup(path.read_text(encoding="utf-8"), "html.parser")


def text(element):
    return " ".join(element.get_text().split())


def rows(table):
    return [row.select("td") for row in table.select("tbody tr")]


def indexed(site):
    return {link["href"] for link in parse(site / "genindex.html").select("article a[href]")}


@pytest.mark.parametrize("algorithm", rlfleet.ALGORITHMS)
def test_every_setting_has_an_anchor_an_index_entry_and_its_range(site, algorithm):
    page = parse(site / "reference/settings.html")
    for field in dataclasses.fields(getattr(rlfleet, algorithm).config_class):
        assert f"reference/settings.html#setting-{field.name}" in indexed(site)
        said = text(page.find(id=f"setting-{field.name}").find_next_sibling("dd"))
        allowed = said.partition("Allowed:")[2].replace(",", "")
        for key, words in [("least", "at least"), ("above", "above"), ("most", "at most")]:
            if (limit := field.metadata.get(key)) is not None:
                assert limit in map(float, re.findall(rf"{words} (-?[\d.e-]*\d)", allowed)), said
        assert all(repr(choice) in allowed for choice in field.metadata.get("choices") or ())
        assert "Live: yes" in said or not field.metadata.get("live")


def test_a_setting_says_where_algorithms_differ_and_whether_it_is_live():
    def field(default, **metadata):
        return dataclasses.field(default=default, metadata={"help": "A *b* c_.", **metadata})

    fields = {"A": field(1, least=0, most=1e9, live=True), "B": field(2, least=0, most=1e9)}
    said = reference.setting_entry("size", fields, "--size N")
    assert r"A \*b\* c\_." in said
    assert said.strip().endswith(
        "Default: ``1`` for A, ``2`` for B. Allowed: at least 0 and at most 1,000,000,000. "
        "Live: yes for A."
    )


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_has_an_entry_in_the_index(site, command):
    flags = {flag for action in parser_for(command)._actions for flag in action.option_strings}
    places = {
        flag: {
            f"reference/cli.html#cmdoption-rlfleet-{command}{flag[1:].removeprefix('-no')}",
            f"reference/settings.html#setting-{flag[2:].removeprefix('no-').replace('-', '_')}",
        }
        for flag in flags - {"-h", "--help"}
    }
    assert [flag for flag in places if not places[flag] & indexed(site)] == []


def test_a_flag_shows_its_range(site):
    flag = parse(site / "reference/cli.html").find(id="cmdoption-rlfleet-evaluate-episodes")
    assert "Allowed: at least 1." in text(flag.find_next_sibling("dd"))


def test_every_symptom_links_to_a_section(site):
    page = parse(site / "reference/symptoms.html")
    page.select_one("#common-troubles").decompose()  # its tables are measurements
    for seen, cause in (row for table in page.select("table") for row in rows(table)):
        links = [link["href"] for link in cause.select("a")]
        assert links and all("#" in link for link in links), text(seen)


def test_the_names_page_says_which_algorithm_takes_each_setting(site):
    taken = {
        name: {field.name for field in dataclasses.fields(getattr(rlfleet, name).config_class)}
        for name in rlfleet.ALGORITHMS
    }
    for ours, takers, *_ in rows(
        parse(site / "reference/names.html").select_one("#settings table")
    ):
        actual = [name for name in taken if text(ours) in taken[name]]
        if actual:
            assert ours.a["href"] == f"settings.html#setting-{text(ours)}"
            assert text(takers) == ("all" if actual == list(taken) else ", ".join(actual))
        else:
            assert ours.a["href"].startswith("cli.html#cmdoption-rlfleet-train"), text(ours)


def test_the_names_page_gives_names_that_rllib_has(site):
    folder = Path(find_spec("ray").origin).parent / "rllib"
    files = [*folder.glob("algorithms/*.py"), *folder.glob("core/rl_module/*.py")]
    files += [folder / "core/learner/learner.py"]
    files += [folder / f"algorithms/{name}/{name}.py" for name in ("ppo", "impala", "sac")]
    files += [folder / "utils/metrics/__init__.py", folder / "connectors/env_to_module/__init__.py"]
    words = {
        word for file in files for word in re.findall(r"\w+", file.read_text(encoding="utf-8"))
    }
    tables = parse(site / "reference/names.html").select(
        "#settings table, #calls-and-results table"
    )
    given = [
        text(code) for table in tables for row in rows(table) for code in row[-2].select("code")
    ]
    assert len(given) > 30
    assert [name for name in given if not set(re.findall(r"\w+", name)) <= words] == []


def test_the_landing_page_links_to_install_and_to_every_reference_page(site, root):
    links = {link["href"] for link in parse(site / "index.html").select("article a[href]")}
    pages = {f"reference/{path.stem}.html" for path in root.glob("source/reference/*.rst")}
    assert links >= pages | {"install.html", "genindex.html"}


def test_the_install_page_gives_the_addresses_that_the_build_knows_and_no_other():
    wheel = "wheels/rlfleet-1-py3-none-any.whl"

    def commands(addresses):
        return re.findall(r"\$ pip install (.*)", install_rst(addresses, wheel))

    known = Addresses("https://example.org/o/n", "abc", "https://example.org/site")
    assert commands(known) == [f"{known.site}/{wheel}", "git+https://example.org/o/n"]
    assert commands(Addresses()) == [wheel.removeprefix("wheels/"), "git+URL"]


def links_in_code(site, lesson):
    (path,) = site.glob(f"tutorials/*/{lesson}.html")
    return {
        text(link): link["href"].partition("#")[2] for link in parse(path).select(".cell pre a")
    }


@pytest.mark.parametrize(
    ("lesson", "name", "entry"),
    [
        ("five_minutes", "rlfleet.IMPALA", ".IMPALA"),
        ("five_minutes", "algo.train", ".train"),
        ("five_minutes", "policy.act", ".act"),
        ("faults_and_checkpoints", "algo.faults", ".faults"),
    ],
)
def test_a_public_name_in_code_links_to_its_entry(site, lesson, name, entry):
    assert links_in_code(site, lesson)[name].endswith(entry)


def test_a_lessons_own_classes_link_nowhere(site, root, lesson_name):
    script = (root / lesson_name).with_suffix(".py")
    own = set(re.findall(r"^class (\w+)", script.read_text(encoding="utf-8"), re.MULTILINE))
    assert own & links_in_code(site, script.stem).keys() == set()


def test_view_source_says_its_encoding_itself(site, root, lesson_name):
    served = (site / lesson_name).with_suffix(".py.txt").read_text(encoding="utf-8")
    assert served == "\ufeff" + (root / lesson_name).with_suffix(".py").read_text(encoding="utf-8")


def test_a_link_to_a_section_that_is_gone_is_reported_with_those_that_exist(tmp_path):
    links = ":section:`index#part`\n\n:section:`index#gone`"
    (tmp_path / "index.rst").write_text(f"Top\n===\n\nPart\n----\n\n{links}\n")
    said, out = io.StringIO(), tmp_path / "out"
    with docutils_namespace():
        options = {"confoverrides": {"extensions": ["sections"]}, "status": None, "warning": said}
        Sphinx(tmp_path, None, out, out / "doctrees", "text", **options).build()
    assert "Top › Part" in (out / "index.txt").read_text(encoding="utf-8")
    assert re.search(r"index.rst:9: .*'index#gone'. Its sections are top, part", said.getvalue())
