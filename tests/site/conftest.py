import os
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
sys.path += [str(ROOT), str(ROOT / "source" / "_ext")]

SITE = ROOT / (os.environ.get("BUILD") or "_build") / "html"


def unavailable(reason):
    (pytest.fail if os.environ.get("REQUIRE_BROWSER") else pytest.skip)(reason)


def pytest_generate_tests(metafunc):
    """Tests that take one of these arguments run once for each such file of the built site."""
    patterns = {
        "page_name": ["*.html", "reference/*.html", "tutorials/*/*.html"],
        "lesson_name": ["tutorials/*/*.html"],
    }
    for argument in patterns.keys() & set(metafunc.fixturenames):
        files = sorted(file for pattern in patterns[argument] for file in SITE.glob(pattern))
        names = [file.relative_to(SITE).as_posix() for file in files]
        metafunc.parametrize(argument, names or ["unbuilt"])


@pytest.fixture(scope="session")
def root():
    return ROOT


@pytest.fixture(scope="session")
def site():
    if not (SITE / "index.html").exists():
        unavailable("the site is not built: run `make html`")
    return SITE


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    from scripts.browser import find_chromium, launch

    with sync_playwright() as playwright:
        if not find_chromium(playwright):
            unavailable("no Chromium: install it, or run `.venv/bin/playwright install chromium`")
        yield launch(playwright)


@pytest.fixture(scope="module")
def address(site, tmp_path_factory):
    from scripts.colab import serve

    host = tmp_path_factory.mktemp("host")
    (host / "some").mkdir()
    (host / "some" / "path").symlink_to(site)
    with serve(host) as server:
        yield f"{server}/some/path"


@pytest.fixture(scope="module")
def context(browser):
    # Reduced motion turns off transitions, which axe would catch halfway.
    context = browser.new_context(reduced_motion="reduce")
    context.set_default_timeout(120_000)  # a busy machine is no fault of the site
    # These tests look at whole pages. test_predictions.py covers what a new reader sees.
    context.add_init_script("try { localStorage.setItem('show-results', true) } catch {}")
    return context


@pytest.fixture
def page(context, address, site):
    """A tab that fails its test on any error, and on any request for something outside the site."""
    page, errors = context.new_page(), []
    inside = (f"{address}/", f"{site.as_uri()}/", "data:")
    page.on("console", lambda line: line.type == "error" and errors.append(line.text))
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.on("request", lambda sent: sent.url.startswith(inside) or errors.append(sent.url))
    page.on("response", lambda got: got.status < 400 or errors.append(f"{got.status} {got.url}"))
    yield page
    page.close()
    assert not errors, "\n".join(errors)


@pytest.fixture(autouse=True)
def no_addresses(monkeypatch):
    """The addresses of the build under test must not reach the builds that tests make."""
    for name in ("REPO_URL", "SITE_URL", "PAGES_PATH"):
        monkeypatch.delenv(name, raising=False)
