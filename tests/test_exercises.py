"""What a check tells a reader."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

from rlfleet.testing import count_waits, device_guard, exercise, expect


@exercise
def check_double(double):
    print("trying")
    expect(double(3), 6, given={"x": 3}, hint="Add it to itself.")


def stub(x):
    raise NotImplementedError


def nested_stub(x):
    def inner():
        raise NotImplementedError

    return inner


class Stub:
    def done(self):
        return 1

    @staticmethod
    def step():
        raise NotImplementedError


@pytest.mark.parametrize(
    "answer", [..., {"a": [1, ...]}, stub, nested_stub, Stub, torch.no_grad()(stub)]
)
def test_a_stub_is_not_answered_yet_and_nothing_runs(answer, capsys):
    check_double(answer)
    (line,) = capsys.readouterr().out.splitlines()
    assert "not answered yet" in line


def test_a_right_answer_is_called_right_even_above_the_stubs_last_line(capsys):
    def double(x):
        return 2 * x
        raise NotImplementedError

    check_double(double)
    assert capsys.readouterr().out == "trying\nThat is right.\n"


def test_a_wrong_answer_gets_the_input_both_values_and_a_hint(capsys):
    with pytest.raises(AssertionError) as caught:
        check_double(lambda x: x * x)
    assert caught.value._render_traceback_() == [
        "Not right yet.",
        "Input:    x = 3",
        "Expected: 6",
        "Got:      9",
        "Hint:     Add it to itself.",
    ]
    assert "right" not in capsys.readouterr().out


def test_a_librarys_not_implemented_error_is_a_crash_and_not_a_stub():
    with pytest.raises(NotImplementedError, match="check_double could not finish"):
        check_double(lambda x: torch.nn.Module()(x))


class Forgetful:
    def __init__(self):
        self.factor = 2

    def double(self, x):
        if x < 0:
            return self.factor * x


@pytest.mark.parametrize("use", [lambda y: y + 1, lambda y: y.shape, lambda y: y[0], torch.exp])
def test_an_answer_that_returns_nothing_gets_a_hint_and_no_traceback(use):
    def double(x):
        x *= 2

    for check, answer, name in [
        (lambda double: use(double(3)), double, "double"),
        (lambda kind: use(kind().double(3)), Forgetful, "Forgetful.double"),
    ]:
        with pytest.raises(AssertionError) as caught:
            exercise(check)(answer)
        assert f"{name} can end without returning" in caught.value._render_traceback_()[-1]


@pytest.mark.parametrize("collect", [lambda y: y, lambda y: [y, y], lambda y: {"y": y}])
def test_a_missing_return_is_named_when_the_check_only_compares_the_result(collect):
    def forgets(x):
        x *= 2

    def is_wrong(x):
        if x > 0:
            return x

    check = exercise(lambda f: expect(collect(f(3)), collect(6), given="3", hint="Double it."))
    for answer in forgets, is_wrong:
        with pytest.raises(AssertionError) as caught:
            check(answer)
        assert ("`return`" in str(caught.value)) == (answer is forgets)


@pytest.mark.parametrize("make", [torch.tensor, np.array, list])
def test_an_answer_that_spoils_an_input_for_the_next_case_is_told_so(make):
    @exercise
    def check(first_plus):
        values = make([1.0, 2.0])
        for extra in 1, 2:
            expect(first_plus(values, extra), 1 + extra, given="[1, 2]", hint="Add them.")

    def in_place(values, extra):
        values[0] += extra
        return values[0]

    with pytest.raises(AssertionError, match="in_place changed its argument `values`"):
        check(in_place)
    with pytest.raises(AssertionError) as caught:
        check(lambda values, extra: values[0] - extra)
    assert "changed" not in str(caught.value)


def test_watching_an_answer_adds_no_wait_for_a_device():
    @exercise
    def check(double):
        with device_guard() as device:
            x = torch.ones(2, device=device)
            with count_waits() as waits:
                double(x)
        expect(len(waits), 0, given="x", hint="Do not read it.")

    check(lambda x: x.mul_(2))


def test_a_check_can_send_an_answer_to_another_process():
    received = []
    exercise(lambda answer: received.append(pickle.loads(pickle.dumps(answer))))(triple)
    assert received == [triple]


def triple(x):
    return 3 * x


def test_an_error_inside_an_answer_keeps_its_traceback():
    def double(x):
        x /= 0

    with pytest.raises(ZeroDivisionError):
        check_double(double)


def test_only_an_expect_counts_as_rejecting_a_wrong_answer(capsys):
    check_double.assert_rejects(lambda x: x)
    assert capsys.readouterr().out == ""
    with pytest.raises(AssertionError, match="check_double accepts a wrong answer"):
        check_double.assert_rejects(lambda x: x + x)
    with pytest.raises(ZeroDivisionError):
        check_double.assert_rejects(lambda x: x / 0)


@pytest.mark.parametrize(
    ("got", "expected"),
    [
        (torch.tensor([0.1, 0.2], requires_grad=True), [0.1, 0.2]),
        ({"a": (np.float32(1), [torch.tensor(2)])}, {"a": [1, np.array([2.0])]}),
        (np.array([True, False]), [True, False]),
        ("backlog", "backlog"),
        (float("inf"), float("inf")),
    ],
)
def test_equal_values_match_whatever_holds_them(got, expected):
    expect(got, expected, given="x", hint="y")


@pytest.mark.parametrize(
    ("got", "expected", "words"),
    [
        (None, [1, 2], "Got:      None"),
        (float("nan"), 1.0, "Got:      nan"),
        (1_000_001, 1_000_000, "Got:      1000001"),
        (torch.ones(3, 1), torch.ones(3), "at [0], [1] should be 1"),
        (1.0, np.ones(2), "Expected: [1, 1]"),
        ([1, 2], [1, 2, 3], "the length is 2 and should be 3"),
        ({"a": 1}, {"b": 1}, "the keys are ['a'] and should be ['b']"),
        ({"a": np.eye(50)}, {"a": np.ones((50, 50))}, "at ['a'][0][1], 0 should be 1"),
    ],
)
def test_values_that_differ_are_refused_briefly_and_nothing_broadcasts(got, expected, words):
    with pytest.raises(AssertionError) as caught:
        expect(got, expected, given="x", hint="y")
    assert words in str(caught.value)
    assert len(str(caught.value)) < 300


def test_a_condition_decides_in_place_of_equality():
    expect(5, "over 3", ok=np.float64(5) > 3, given="x", hint="y")
    with pytest.raises(AssertionError, match="Expected: over 3\nGot:      2"):
        expect(2, "over 3", ok=torch.tensor(2) > 3, given="x", hint="y")


def test_checking_an_exercise_needs_no_torch():
    code = "import sys; from rlfleet.testing import exercise; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
