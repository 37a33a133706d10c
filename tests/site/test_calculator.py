"""The calculator in the lesson on capacity planning."""

import pytest


@pytest.fixture
def calculator(page, site):
    page.goto((site / "tutorials/scale/capacity_planning.html").as_uri())
    page.evaluate("document.querySelectorAll('article details').forEach((d) => d.open = true)")
    return page.locator("[data-script='calculator.js']")


def test_typed_values_give_minimums_that_are_rounded_up(calculator):
    readout = calculator.locator(".figure-readout")
    assert "at least 6 workers" in readout.inner_text()
    # A fragment then takes 20 * (61.35 + 0.25) + 2.2 = 1,234.2 ms.
    for label, value in ("Environment step", "61.35"), ("Transfer", "2.2"), ("Update, L", "1"):
        calculator.get_by_label(label).fill(value)
    assert "at least 4,937 workers" in readout.inner_text()
    assert "at least 1,235 updates" in readout.inner_text()


@pytest.mark.parametrize("typed", ["", "0", "-3", "2.5"])
def test_a_value_that_makes_no_sense_is_named(calculator, typed):
    calculator.get_by_label("Fragments per batch").fill(typed)
    text = calculator.locator(".figure-readout").inner_text()
    assert text.startswith("Fragments per batch, k: ") and "worker" not in text
