"""Run the lessons that need it, and hand their pages to Sphinx.

sphinx-gallery parses and executes the scripts, through ``private_gallery``. All that is generated
lies beside the output folder:

- ``results/``: each lesson's last successful run;
- ``generated/``: the reStructuredText of its page.

With neither ``course_page`` (one lesson's name) nor ``course_preview`` (run nothing), the build is
a full one, and only that counts as a test.
"""

import difflib
import json
from pathlib import Path
from typing import Any

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.config import Config
from sphinx.environment import BuildEnvironment
from sphinx.errors import ConfigError
from sphinx.util.docutils import SphinxDirective

from . import assets, markup, private_sphinx, routes
from .addresses import find_addresses
from .code_links import link_code
from .lessons import read_part
from .mistakes import plainly, script_line
from .notebooks import make_notebook, setup_cells
from .pages import (
    Page,
    clone_rst,
    extras_rst,
    html,
    install_rst,
    lesson_rst,
    path_rst,
    reference_rst,
    routes_rst,
)
from .results import Results, digest


def write_if_changed(path: Path, text: str) -> None:
    if not path.exists() or path.read_text(encoding="utf-8") != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")


class Generated(SphinxDirective):
    """Stands for the text that the build wrote under this directive's name."""

    def run(self) -> list[nodes.Node]:
        path = Path(self.config.course_generated, f"{self.name}.txt")
        self.env.note_dependency(path)
        return self.parse_text_to_nodes(path.read_text(encoding="utf-8"))


class Course:
    def __init__(self, app: Sphinx, config: Config) -> None:
        self.root, self.site = Path(app.confdir), Path(app.outdir)
        self.generated = self.site.parent / "generated"
        config.course_generated = str(self.generated)
        self.only: str = config.course_page
        self.full = not (self.only or config.course_preview)
        self.addresses = find_addresses(self.root)
        self.pages: dict[str, Page] = {}
        self.changed = False
        # A name may be listed before its lesson is written.
        self.names = [
            name
            for part, names in config.course_parts.items()
            for name in names
            if (self.root / f"tutorials/{part}/{name}.py").exists()
        ]
        self.check_names(config)
        self.parts = [
            read_part(self.root / "tutorials" / part, [n for n in names if self.wanted(part, n)])
            for part, names in config.course_parts.items()
        ]
        self.routes = self.read_routes(config)
        reference = {path.stem for path in Path(app.srcdir, "reference").glob("*.rst")}
        if self.only:
            absent = {n for n in reference if not (self.site / f"reference/{n}.html").exists()}
            config.exclude_patterns += [f"reference/{name}.rst" for name in sorted(absent)]
            reference -= absent
        ordered = dict.fromkeys([*config.course_reference, *sorted(reference)])
        self.reference = [f"reference/{name}" for name in ordered if name in reference]
        if self.only:
            config.nitpicky = False
            config.suppress_warnings += ["ref"]
        # What pages and notebooks depend on, and Sphinx cannot see.
        outline = [(p.title, [(one.title, one.requires) for one in p.lessons]) for p in self.parts]
        code = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
        config.course_key = digest([self.addresses, self.reference, outline, code, config.nitpicky])

    def check_names(self, config: Config) -> None:
        listed = {f"{part}/{n}.py" for part, names in config.course_parts.items() for n in names}
        found = {f"{p.parent.name}/{p.name}" for p in self.root.glob("tutorials/*/*.py")}
        if unlisted := {p for p in found - listed if self.full or self.only == Path(p).stem}:
            raise ConfigError(f"Add {', '.join(sorted(unlisted))} to course_parts in conf.py.")
        if self.only and self.only not in self.names:
            near = difflib.get_close_matches(self.only, self.names) or self.names
            raise ConfigError(f"No lesson is named {self.only!r}. Try: {', '.join(near)}.")

    def read_routes(self, config: Config) -> dict[str, list[str]]:
        """Each route's lessons. A build of one lesson has only the routes that it has pages for."""
        parts = {
            part: [name for name in names if name in self.names]
            for part, names in config.course_parts.items()
        }
        lessons = {lesson.name: lesson for part in self.parts for lesson in part.lessons}
        found = {goal: routes.stops(route, parts) for goal, route in config.course_routes.items()}
        if self.only:
            return {goal: names for goal, names in found.items() if lessons.keys() >= set(names)}
        faults = [
            f"In course_routes in conf.py, {goal!r} {fault}."
            for goal, names in found.items()
            for fault in routes.faults(names, lessons, parts)
        ]
        if faults:
            raise ConfigError("\n".join(faults))
        return found

    def wanted(self, part: str, name: str) -> bool:
        """A build of one lesson keeps the pages that the site has already, and adds no others."""
        if name not in self.names:
            return False
        built = (self.site / f"tutorials/{part}/{name}.html").exists()
        return built or self.only in ("", name)

    def generate(self, app: Sphinx) -> None:
        results = Results(self.root, self.site.parent / "results", app.config.release)
        lessons = [lesson for part in self.parts for lesson in part.lessons]
        if not app.config.course_preview:
            asked = [lesson for lesson in lessons if self.only in ("", lesson.name)]
            results.bring_up_to_date(asked, app.config.course_one_core)
        self.wheel = assets.build_wheel(self.root, self.site)
        for lesson in lessons:
            result = results.load(lesson)
            page = self.pages[lesson.name] = Page(lesson, result, self.names.index(lesson.name) + 1)
            write_if_changed(self.rst(lesson.name), lesson_rst(page, self.addresses, self.wheel))
            # The byte order mark tells a browser the encoding, where the server does not.
            script = "\ufeff" + lesson.path.read_text(encoding="utf-8-sig")
            write_if_changed(self.site / f"{lesson.docname}.py.txt", script)
            pictures = list(result.folder.glob("*.webp")) if result else []
            assets.mirror(pictures, self.site / "_images" / lesson.name)
        private_sphinx.add_pages(app, {one.docname: self.rst(one.name) for one in lessons})
        private_sphinx.relocate_warnings(self.relocate)
        assets.copy_static(self.site / "_static")
        package = self.addresses.package(self.wheel)
        self.setups = {one.name: setup_cells(one, package, app.config.release) for one in lessons}
        first = next(iter(self.pages.values()), None)
        stops = {goal: [self.pages[name] for name in names] for goal, names in self.routes.items()}
        pieces = {
            "course-routes": routes_rst(stops),
            "course-agent": html("agent", first),
            "course-path": path_rst(self.parts, self.pages),
            "course-reference": reference_rst(self.reference),
            "course-install": install_rst(self.addresses, self.wheel),
            "course-extras": extras_rst(self.root / "pyproject.toml", self.addresses, self.wheel),
            "course-clone": clone_rst(self.addresses),
        }
        for name, text in pieces.items():
            write_if_changed(self.generated / f"{name}.txt", text)
            app.add_directive(name, Generated)

    def rst(self, name: str) -> Path:
        return self.generated / f"{name}.rst"

    def relocate(self, location: str, message: str) -> str:
        """Move a warning about a generated page to the script that its author wrote."""
        file, _, line = location.partition(".rst:")
        rst = Path(f"{file.removesuffix('.rst')}.rst")
        if rst.stem not in self.pages or rst.resolve() != self.rst(rst.stem).resolve():
            return location
        script = self.pages[rst.stem].lesson.path
        return f"{script}:{script_line(script, rst, int(line) if line.isdigit() else 1, message)}"

    def page(self, docname: str) -> Page | None:
        return next((p for p in self.pages.values() if p.lesson.docname == docname), None)

    def find_outdated(self, app: Sphinx, env: BuildEnvironment, *docs: set[str]) -> list[str]:
        notebooks = self.site / "notebooks"
        lost = [p for name, p in self.pages.items() if not (notebooks / f"{name}.ipynb").exists()]
        self.changed = any(docs)
        return [page.lesson.docname for page in lost]

    def recheck_links(self, app: Sphinx, env: BuildEnvironment) -> list[str]:
        """An edit to one page can break a link on another, which Sphinx would not revisit."""
        return sorted(env.found_docs) if self.changed and self.full else []

    def complete_page(
        self, app: Sphinx, docname: str, template: str, context: dict[str, Any], doctree: object
    ) -> None:
        context["addresses"] = self.addresses
        if docname == app.config.root_doc:
            app.add_css_file("landing.css", priority=900)
        if page := self.page(docname):
            body = context["body"]
            context["body"] = link_code(body, page, app)
            setup = self.setups[page.lesson.name]
            notebook = make_notebook(page.lesson, body, self.addresses, setup, self.site)
            write_if_changed(self.site / "notebooks" / f"{page.lesson.name}.ipynb", notebook)
            # A page under file:// may load a script, but may not fetch or download a file.
            script = f"saveNotebook({json.dumps(notebook)});\n"
            write_if_changed(self.site / "notebooks" / f"{page.lesson.name}.js", script)

    def finish(self, app: Sphinx, error: Exception | None) -> None:
        """Remove what no longer has a source, and mark the site if this was a full test."""
        if error or private_sphinx.has_warned(app):
            return
        for path in [*self.site.glob("tutorials/*/*"), *self.site.glob("reference/*.html")]:
            if path.relative_to(self.site).as_posix().split(".")[0] not in app.env.found_docs:
                path.unlink()
        for path in self.site.glob("notebooks/*"):
            if path.stem not in self.pages:
                path.unlink()
        Path(app.doctreedir, "clean").touch()
        if self.full:
            (self.site / ".tested").touch()


def start(app: Sphinx, config: Config) -> None:
    Path(app.outdir, ".tested").unlink(missing_ok=True)
    course = Course(app, config)
    # Sphinx warns only about what it reads afresh, so it must forget a build that was not clean.
    if not Path(app.doctreedir, "clean").exists():
        private_sphinx.forget_last_build(Path(app.doctreedir))
    Path(app.doctreedir, "clean").unlink(missing_ok=True)
    app.connect("builder-inited", plainly(course.generate))
    app.connect("env-get-outdated", course.find_outdated)
    app.connect("env-updated", course.recheck_links)
    app.connect("html-page-context", course.complete_page)
    app.connect("build-finished", course.finish, priority=900)


def setup(app: Sphinx) -> dict[str, Any]:
    app.add_config_value("course_parts", {}, "env")
    app.add_config_value("course_routes", {}, "")
    app.add_config_value("course_reference", [], "env")
    app.add_config_value("course_one_core", [], "")
    app.add_config_value("course_page", "", "")
    app.add_config_value("course_preview", False, "")
    app.add_config_value("course_generated", "", "")
    app.add_config_value("course_key", "", "env")
    app.connect("config-inited", plainly(start))
    markup.setup(app)
    return {"parallel_read_safe": False, "parallel_write_safe": False}
