"""The built site in a real browser, served under a sub-path and from file://."""

import json
import re
from importlib.resources import files

import pytest

AXE = (files("axe_playwright_python") / "axe.min.js").read_text(encoding="utf-8")
VIEWS = [(1280, "light"), (1280, "dark"), (390, "light"), (390, "dark")]
AXE_VIEWS = [(1280, "light"), (390, "dark")]  # each width and each theme once, as axe is slow
INTERACTIVE = [
    "tutorials/impala/vtrace.html",
    "tutorials/impala/training_iteration.html",
    "tutorials/slateq/recommending_slates.html",
    "tutorials/scale/capacity_planning.html",
    "tutorials/practice/self_play.html",
]
SELF_PLAY = "tutorials/practice/self_play.html"

SETTLE = """async () => {
    for (const fold of document.querySelectorAll("article details")) fold.open = true;
    for (const image of document.images) image.loading = "eager";
    await Promise.allSettled([...document.images].map((image) => image.decode()));
    await window.MathJax?.startup?.promise;
    await document.fonts.ready;
    for (let i = 0; i < 5; i++) await new Promise(requestAnimationFrame);
}"""
FAULTS = """() => {
    const all = (selector) => [...document.querySelectorAll(selector)];
    const root = document.documentElement;
    const article = document.querySelector("main .bd-article-container").getBoundingClientRect();
    const shown = (element) => element.checkVisibility();
    const faults = {
        "sideways scroll": root.scrollWidth > root.clientWidth ? [root] : [],
        "wider than the page": all("article :is(img, svg, p, mjx-container:not([display]))")
            .filter((e) => !e.closest("table, .math.notranslate:not(span), .output_html"))
            .filter((e) => shown(e) && e.getBoundingClientRect().right > article.right + 1),
        "hidden off to the right": all("article pre, .pst-scrollable-table-container")
            .filter((e) => !e.closest(".highlight-python, .cell-output"))
            .filter((e) => shown(e) && e.scrollWidth > e.clientWidth),
        "broken image": all("img").filter((image) => !image.naturalWidth),
        "no alt text": all("article :is(img, svg[role=img])").filter(
            (e) => (e.getAttribute("alt") ?? e.getAttribute("aria-label") ?? "").length < 15),
        "not one image a figure": all("figure.computed").filter(
            (e) => shown(e) && [...e.querySelectorAll("img")].filter(shown).length !== 1),
        "unrendered maths": all(".math").filter((e) => !e.querySelector("mjx-container")),
        "bad maths": all("mjx-merror, mjx-mtext[style*=red]"),
    };
    return Object.entries(faults).flatMap(
        ([fault, found]) => found.map((e) => `${fault}: ${e.outerHTML.slice(0, 160)}`));
}"""
# Highlighted code is thousands of spans in a dozen colours, so axe gets one span of each kind.
SERIOUS = """async () => {
    const seen = new Set();
    for (const span of document.querySelectorAll("pre span")) {
        const kind = `${span.className} ${span.parentElement.tagName}`;
        if (seen.has(kind) && !span.closest("a")) span.replaceWith(span.textContent);
        seen.add(kind);
    }
    for (const pre of document.querySelectorAll("pre")) pre.normalize();
    // Preloading resolves a stylesheet's @import against the wrong folder.
    const options = { resultTypes: ["violations"], preload: false };
    const { violations } = await axe.run({ exclude: ["mjx-math"] }, options);
    return violations
        .filter(({ impact }) => ["serious", "critical"].includes(impact))
        .flatMap(({ id, nodes }) => nodes.map((node) => `${id}: ${node.html.slice(0, 160)}`));
}"""


def show(page, width, theme):
    page.set_viewport_size({"width": width, "height": 800})
    page.emulate_media(color_scheme=theme)
    page.wait_for_selector(f"html[data-theme={theme}]")
    page.evaluate(SETTLE)


def test_page_is_sound_at_both_widths_in_both_themes(page, address, page_name):
    page.goto(f"{address}/{page_name}")
    page.evaluate(AXE)
    # Lessons are long and share one template, so most of them get axe in one view only.
    plain_lesson = page_name.startswith("tutorials/") and page_name not in INTERACTIVE
    faults, axe_views = {}, AXE_VIEWS[plain_lesson:]
    for view in VIEWS:
        show(page, *view)
        faults[view] = page.evaluate(FAULTS) + (page.evaluate(SERIOUS) if view in axe_views else [])
    assert {view: found for view, found in faults.items() if found} == {}


def test_the_page_checks_can_fail(page, address):
    page.goto(f"{address}/building.html")
    page.evaluate(AXE)
    page.locator("article").evaluate(
        """(article) => article.insertAdjacentHTML("beforeend",
        `<p style="width: 3000px; color: #eee">Faint</p><span class="math">x</span><img>
        <pre style="white-space: pre">${"wide ".repeat(99)}</pre>`)"""
    )
    show(page, 390, "light")
    found = {fault.split(":")[0] for fault in page.evaluate(FAULTS) + page.evaluate(SERIOUS)}
    assert found >= {"wider than the page", "broken image", "no alt text", "unrendered maths"}
    assert found >= {"color-contrast", "image-alt", "hidden off to the right"}


@pytest.mark.parametrize("name", INTERACTIVE)
def test_every_control_of_an_interactive_figure_answers_the_keyboard(page, site, name):
    page.goto((site / name).as_uri())
    show(page, 1280, "light")
    assert page.evaluate(FAULTS) == []
    assert page.locator(".interactive-static").first.is_hidden()
    figure = page.locator(".interactive-root").first
    drawn = """(root) => [...root.children]
        .filter((child) => !child.matches(".figure-controls")).map((child) => child.innerHTML)"""
    controls = figure.locator("input, select").all()
    assert controls
    for control in controls:
        control.focus()
        seen = [figure.evaluate(drawn)]
        for key in ("Home", "End"):
            page.keyboard.press(key)
            seen.append(figure.evaluate(drawn))
        assert seen[1] != seen[2], control.evaluate("(input) => input.parentElement.innerText")
        assert "NaN" not in str(seen)


def test_the_timeline_follows_the_mouse(page, site):
    page.goto((site / INTERACTIVE[1]).as_uri())
    figure = page.locator(".interactive-root").first
    slider = figure.locator("input[type=range]").first
    drawn = []
    for x in (15, 120):
        slider.click(position={"x": x, "y": 12})
        drawn.append(figure.locator("svg").first.inner_html())
    assert drawn[0] != drawn[1]


@pytest.mark.parametrize("width", [1280, 390])
def test_the_timeline_works_once_a_new_reader_shows_its_result(browser, site, width):
    with browser.new_context(viewport={"width": width, "height": 800}) as context:
        page = context.new_page()
        page.goto((site / INTERACTIVE[1]).as_uri())
        assert page.locator("[hidden] .interactive-root").count() == 1
        page.get_by_role("button", name="Show the result").first.click()
        figure = page.locator(".interactive-root").first
        chart = figure.locator("svg").first
        box = chart.bounding_box()
        assert 0.9 * figure.bounding_box()["width"] < box["width"] <= width
        times = []
        for fraction in 0.4, 0.8:
            chart.click(position={"x": fraction * box["width"], "y": 60})
            times.append(float(figure.locator("input").input_value()))
        assert 0 < times[0] < times[1]


def marks(page):
    return "".join(mark or "." for mark in page.locator(".figure-board button").all_inner_texts())


def test_tic_tac_toe_is_played_by_keyboard_against_the_lessons_policy(page, address):
    page.goto(f"{address}/{SELF_PLAY}")
    replies = json.loads(page.locator(".interactive script").text_content())
    page.get_by_label("You play").focus()
    for key in ("Tab", "ArrowRight", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    board = list("....X....")
    board[replies["....X...."]] = "O"
    assert marks(page) == "".join(board)
    assert page.locator(":focus").get_attribute("aria-label") == "centre: X"

    page.keyboard.press("Space")  # the square is taken
    show(page, 390, "dark")  # a resize draws the figure again
    assert marks(page) == "".join(board) and page.url.endswith(SELF_PLAY)
    page.get_by_role("button", name="New game").press("Enter")
    assert marks(page) == "." * 9


def test_following_the_hints_beats_the_tic_tac_toe_policy(page, address):
    page.goto(f"{address}/{SELF_PLAY}")
    show(page, 390, "light")
    readout, endings = page.locator(".figure-readout"), []
    for seat in (0, 1):
        page.get_by_label("You play").select_option(index=seat)
        assert marks(page).count("X") == seat
        promises = set()
        while readout.inner_text().endswith("Your move."):
            page.get_by_role("button", name="Hint").click()
            promises.add("You can force a win" in readout.inner_text())
            square = re.search(r"[Tt]he ([a-z ]+) square", readout.inner_text())[1]
            page.get_by_role("button", name=f"{square}: empty").click()
        endings.append(won := readout.inner_text() == "You win!")
        assert promises == {won}
        assert page.locator(".figure-board .winning.yours").count() == 3 * won
        assert page.locator(".figure-board [aria-disabled=false]").count() == 0
    assert any(endings)


@pytest.mark.parametrize("name", INTERACTIVE)
def test_without_javascript_the_static_figure_shows(browser, site, name):
    with browser.new_context(java_script_enabled=False) as context:
        page = context.new_page()
        page.goto((site / name).as_uri())
        assert page.locator(".interactive-static img").first.is_visible()
        assert page.locator(".interactive-live").first.is_hidden()


def test_a_solution_unfolds_by_keyboard(page, address):
    page.goto(f"{address}/{INTERACTIVE[0]}")
    solution = page.locator("details.solution").first
    assert solution.locator("pre").first.is_hidden()
    solution.locator("summary").press("Enter")
    assert solution.locator("pre").first.is_visible()


def test_the_first_screen_shows_a_trained_agent_that_plays_and_pauses(page, address):
    page.set_viewport_size({"width": 1280, "height": 720})
    page.goto(f"{address}/index.html")
    for part in (".hero-actions", ".hero-agent"):
        box = page.locator(part).bounding_box()
        assert box["y"] + box["height"] <= 720
    moving = "document.querySelector('.hero-agent img').currentSrc.includes('moving')"
    page.get_by_role("button", name="Play").first.click()
    page.wait_for_function(moving)
    page.get_by_role("button", name="Pause").click()
    page.wait_for_function(f"!{moving}")


@pytest.mark.parametrize("name", INTERACTIVE)
def test_after_a_link_and_back_a_figure_shows_what_its_controls_say(page, address, name):
    page.goto(f"{address}/{name}")
    figure = page.locator(".interactive-root").first
    for control in figure.locator("input, select").all():
        control.press("End")
    page.locator(".navbar-brand").first.click()
    page.wait_for_url("**/index.html")
    page.go_back()
    page.evaluate(SETTLE)
    shown = figure.inner_text()
    for control in figure.locator("input, select").all():
        control.dispatch_event("input")
    assert figure.inner_text() == shown


def test_after_a_click_on_the_timeline_the_arrow_keys_move_it(page, address):
    page.goto(f"{address}/{INTERACTIVE[1]}")
    figure = page.locator(".interactive-root").first
    figure.locator("svg").first.click(position={"x": 150, "y": 60})
    clicked = float(figure.locator("input").input_value())
    page.keyboard.press("ArrowRight")
    assert float(figure.locator("input").input_value()) > clicked


@pytest.mark.parametrize("served", [True, False], ids=["http", "file"])
def test_download_notebook_saves_the_notebook(page, address, site, served):
    page.goto(f"{address if served else site.as_uri()}/{INTERACTIVE[0]}")
    with page.expect_download() as started:
        page.get_by_role("link", name="Download notebook").click()
    assert started.value.suggested_filename == "vtrace.ipynb"
    assert started.value.path().read_bytes() == (site / "notebooks/vtrace.ipynb").read_bytes()
    assert page.url.endswith(INTERACTIVE[0])


def test_view_source_keeps_its_letters_on_a_server_that_sends_no_charset(browser, address, root):
    script = next(p for p in sorted(root.glob("tutorials/*/*.py")) if not p.read_bytes().isascii())
    with browser.new_context() as context:
        page = context.new_page()
        response = page.goto(f"{address}/{script.relative_to(root)}.txt")
        assert response.headers["content-type"] == "text/plain"
        assert page.locator("pre").text_content() == script.read_text(encoding="utf-8")


IN_VIEW = """(element) => {
    const { x, y, height } = element.getBoundingClientRect();
    return element.contains(document.elementFromPoint(x + 5, y + height / 2));
}"""


@pytest.mark.parametrize("width", [1280, 390])
def test_the_sidebar_shows_the_current_page(page, address, width):
    page.set_viewport_size({"width": width, "height": 600})
    for name in ("install.html", "building.html", "tutorials/start/five_minutes.html"):
        page.goto(f"{address}/{name}")
        if width == 390:
            page.locator(".primary-toggle").first.click()
        page.wait_for_function(IN_VIEW, arg=page.query_selector(".bd-docs-nav a.current"))


@pytest.mark.parametrize(
    ("name", "drawer", "link"),
    [("index.html", "primary", "Lessons"), (INTERACTIVE[0], "secondary", "Exercises")],
)
def test_on_a_phone_a_link_within_the_page_closes_its_drawer(page, address, name, drawer, link):
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(f"{address}/{name}")
    page.locator(f".{drawer}-toggle").first.click()
    page.locator("dialog[open]").get_by_role("link", name=link, exact=True).click()
    assert page.locator("dialog[open]").count() == 0
    page.wait_for_function(IN_VIEW, arg=page.query_selector(":target > h2"))


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_on_a_phone_a_figure_enlarges_to_the_size_it_was_drawn_for(page, address, theme):
    page.goto(f"{address}/{INTERACTIVE[0]}")
    show(page, 390, theme)
    figure = page.locator("figure.computed").first
    small = figure.locator(f"img.only-{theme}")
    figure.get_by_role("button", name="Enlarge").press("Enter")
    large = page.locator("dialog[open] img")
    assert large.bounding_box()["width"] >= int(small.get_attribute("width")) > 390
    page.wait_for_function("document.querySelector('dialog[open] img').naturalWidth")
    assert large.get_attribute("src").endswith(f"{theme}.webp")
    page.keyboard.press("Escape")
    small.click()
    page.get_by_role("button", name="Close").click()
    assert page.locator("dialog[open]").count() == 0


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_on_a_phone_a_diagram_enlarges_and_keeps_its_colours(page, address, theme):
    page.goto(f"{address}/contributing.html")
    show(page, 390, theme)
    small = page.locator("figure.diagram svg").first
    page.get_by_role("button", name="Enlarge").first.press("Enter")
    large = page.locator("dialog[open] svg")
    assert large.bounding_box()["width"] > 1.3 * small.bounding_box()["width"]
    fills = "(svg) => [...svg.children].map((shape) => getComputedStyle(shape).fill)"
    assert large.evaluate(fills) == small.evaluate(fills)
    page.keyboard.press("Escape")
    assert page.locator("dialog[open]").count() == 0


def test_on_a_phone_printed_output_keeps_its_lines_and_scrolls_by_keyboard(page, address):
    page.goto(f"{address}/tutorials/trust/learning_tests.html")
    outputs, seen = page.locator(".cell-output pre"), []
    lines = """(all) => all.map((pre) => {
        const range = document.createRange();
        range.selectNodeContents(pre);
        const bottoms = [...range.getClientRects()].map((box) => Math.round(box.bottom));
        return [pre.innerText, new Set(bottoms).size];
    })"""
    for width in (1280, 390):
        show(page, width, "light")
        seen.append(outputs.evaluate_all(lines))
    assert seen[0] == seen[1]
    wide = "(all) => all.filter((pre) => pre.scrollWidth > pre.clientWidth).map((p) => p.tabIndex)"
    assert set(outputs.evaluate_all(wide)) == {0}


@pytest.mark.parametrize(("width", "height"), [(1280, 720), (390, 664)])
def test_every_route_and_its_hours_are_on_the_first_screen(page, address, width, height):
    page.set_viewport_size({"width": width, "height": height})
    page.goto(f"{address}/index.html")
    page.evaluate("document.fonts.ready")
    routes = page.locator(".route").all()
    assert len(routes) >= 6
    for route in routes:
        box = route.bounding_box()
        assert box["y"] + box["height"] <= height
        assert re.search(r"[\d.]+ h, or [\d.]+ h with exercises", route.inner_text())
    routes[0].locator("summary").press("Enter")
    routes[0].get_by_role("link").first.click()
    page.wait_for_url("**/five_minutes.html")


def test_a_stacked_table_labels_every_cell_including_the_first(page, address):
    page.goto(f"{address}/reference/names.html")
    show(page, 320, "light")
    table = page.locator("table.stacked").first
    labels = table.locator("tbody tr").first.evaluate(
        "(row) => [...row.cells].map((cell) => getComputedStyle(cell, '::before').content)"
    )
    headings = table.locator("thead th").all_text_contents()
    assert all(heading.strip() in label for heading, label in zip(headings, labels, strict=True))
