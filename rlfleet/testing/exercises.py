"""Checks for the course's exercises, which tell a reader what is wrong with an answer."""

import contextlib
import copy
import dis
import functools
import inspect
import io
import itertools
import math
import reprlib
import sys
import textwrap
import traceback
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any

import numpy as np


class _WrongAnswer(AssertionError):
    got_none = False  # whether None stood where a value was expected

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback, which would show the check's own code."""
        return str(self).splitlines()


class _Watched:
    """A reader's function, which notes when it changes an argument that the check may use again."""

    def __init__(self, function: FunctionType, notes: set[str]) -> None:
        functools.update_wrapper(self, function)
        self._function = function
        self._notes = notes

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        names = self._function.__code__.co_varnames[: self._function.__code__.co_argcount]
        given = dict(zip(names, args, strict=False)) | kwargs
        before = {name: _fingerprint(value) for name, value in given.items()}
        result = self._function(*args, **kwargs)
        if result is not None:  # otherwise, changing an argument is probably its job
            self._notes.update(
                f"{self._function.__name__} changed its argument `{name}` in place. The check may "
                "use it again, so work on a copy unless the exercise asks for the change."
                for name, value in given.items()
                if _fingerprint(value) != before[name]
            )
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets the function itself."""
        return copy.copy, (self._function,)


class _Check:
    def __init__(self, check: Callable[..., object]) -> None:
        functools.update_wrapper(self, check)
        self._check = check

    def __call__(self, *answers: Any) -> None:
        parts = list(_parts(answers))
        functions = list(filter(inspect.isfunction, parts))
        todo = ["the three dots" for part in parts if part is ...] + [
            f"`raise NotImplementedError` in {f.__qualname__}"
            for f in functions
            if _is_stub(f.__code__)
        ]
        if todo:
            print(f"This exercise is not answered yet: replace {todo[0]}.")
            return
        silent = " or ".join(f.__qualname__ for f in functions if _may_return_none(f.__code__))
        no_return = f"{silent} can end without returning a value. Is a `return` missing?"
        notes: set[str] = set()
        try:
            self._check(*(_Watched(a, notes) if inspect.isfunction(a) else a for a in answers))
        except _WrongAnswer as wrong:
            if silent and wrong.got_none:
                notes.add(no_return)
            wrapped = [textwrap.fill(note, 78) for note in sorted(notes)]
            wrong.args = ("\n".join([str(wrong), *(_row("Note", n) for n in wrapped)]),)
            raise
        except Exception as error:
            # If the answer's own code raised, the traceback is what the reader needs.
            failed = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
            if silent and not any(f.__code__ in failed for f in functions):
                raise _WrongAnswer(
                    f"Not right yet.\nThe check could not use your result: {error!r}\n"
                    f"Hint: {no_return}"
                ) from None
            error.add_note(
                f"Not right yet: {self._check.__name__} could not finish with your answer. Look "
                "for your own code in the traceback above. If it is not there, check that you "
                "return what the exercise asks for."
            )
            raise
        print("That is right.")

    def assert_rejects(self, *answers: Any) -> None:
        # Only ``expect`` counts: a wrong answer with a typo in it would prove nothing.
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                self._check(*answers)
        except _WrongAnswer:
            return
        raise AssertionError(f"{self._check.__name__} accepts a wrong answer.")


def exercise(check: Callable[..., object]) -> _Check:
    """Decorate a function that takes a reader's answers, and tries them with :func:`expect`.

    Called with a stub, the check says that the exercise is not answered yet, and runs nothing. A
    stub is ``...``, or a function or class whose own code has ``raise NotImplementedError``.
    Otherwise the check says that the answer is right, or raises. An answer that does not return
    its result, or that fails after changing an argument in place, gets a note that says so.

    ``check.assert_rejects(*answers)`` tests the check itself. It prints nothing, and raises unless
    an :func:`expect` refuses those answers.
    """
    return _Check(check)


def expect(
    got: Any,
    expected: Any,
    *,
    given: str | Mapping[str, Any],
    hint: str,
    ok: Any = None,
    tolerance: float = 1e-5,
) -> None:
    """Raise an ``AssertionError`` with an explanation, unless ``got`` matches ``expected``.

    Args:
        got: What the answer gave: a number, string, array or tensor, or lists, tuples and dicts of
            them. Shapes must match, and a list, a tuple, an array and a tensor are alike.
        expected: What it should be. With ``ok``, words such as ``"more than 100"``.
        given: The input, in words or as a dict from names to values.
        hint: What to think about next.
        ok: Whether the answer is right, where that is not a matter of being equal.
        tolerance: How far floats may differ, absolutely or as a fraction of their size.
    """
    place = _first_difference(got, expected, tolerance) if ok is None else None if ok else ""
    if place is None:
        return
    if isinstance(given, Mapping):
        given = "\n".join(f"{name} = {_show(value)}" for name, value in given.items())
    in_words = ok is not None and isinstance(expected, str)
    rows = {
        "Input": given,
        "Expected": expected if in_words else _show(expected),
        "Got": got if in_words and isinstance(got, str) else _show(got),
        "Differs": place,
        "Hint": textwrap.fill(hint, 78),
    }
    shown = [_row(name, text) for name, text in rows.items() if text]
    wrong = _WrongAnswer("\n".join(["Not right yet.", *shown]))
    wrong.got_none = _holds_none(got) and not _holds_none(expected)
    raise wrong


def _row(name: str, text: str) -> str:
    return f"{name + ':':10}{text}".replace("\n", "\n" + " " * 10)


def _holds_none(value: Any) -> bool:
    return any(part is None for part in _parts(value))


def _fingerprint(value: Any, depth: int = 2) -> Any:
    """Something that is different after a tensor, an array or a container is changed in place."""
    if isinstance(value, np.ndarray):
        return hash(value.tobytes())
    if isinstance(value, list | tuple | dict) and depth:
        items = value.values() if isinstance(value, dict) else value
        return [_fingerprint(item, depth - 1) for item in items]
    if isinstance(value, int | float | str):
        return repr(value)
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        from rlfleet._torch_private import changes_to  # reading the values could wait for a device

        return changes_to(value)
    return None


def _parts(answer: Any) -> Iterator[Any]:
    """Yield the items of containers and the methods of classes, without their decorators."""
    if isinstance(answer, list | tuple | dict):
        for item in answer.values() if isinstance(answer, dict) else answer:
            yield from _parts(item)
    for part in vars(answer).values() if inspect.isclass(answer) else [answer]:
        function: Any = part.fget if isinstance(part, property) else part
        wraps = type(function) in (FunctionType, staticmethod, classmethod)
        yield inspect.unwrap(function) if wraps else function


def _may_return_none(code: CodeType) -> bool:
    # Python 3.12 and 3.13 compile `return None` to one instruction, and other versions to two.
    return code.co_name != "__init__" and any(
        (step.opname, step.argval) == ("RETURN_CONST", None)
        or (before.opname, before.argval, step.opname) == ("LOAD_CONST", None, "RETURN_VALUE")
        for before, step in itertools.pairwise(dis.get_instructions(code))
    )


def _is_stub(code: CodeType) -> bool:
    # Read the code without running it: a stub may be meant for another process, and PyTorch
    # raises NotImplementedError for mistakes of other kinds.
    return any(
        _is_stub(step.argval)
        if isinstance(step.argval, CodeType)
        else (step.opname, step.argval) == ("LOAD_GLOBAL", "NotImplementedError")
        for step in dis.get_instructions(code)
    )


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _first_difference(got: Any, expected: Any, tolerance: float, at: str = "") -> str | None:
    """Return None if the two match. Otherwise say where they differ, or "" for two scalars."""
    got = _plain(got)
    expected = _plain(expected)
    where = f"at {at}, " if at else ""
    if isinstance(got, list | tuple) and isinstance(expected, list | tuple):
        if len(got) != len(expected):
            return f"{where}the length is {len(got)} and should be {len(expected)}"
        got = dict(enumerate(got))
        expected = dict(enumerate(expected))
    elif not (isinstance(got, Mapping) and isinstance(expected, Mapping)):
        if isinstance(got, int | float) and isinstance(expected, int | float):
            slack = 0 if isinstance(got, int) and isinstance(expected, int) else tolerance
            same = math.isclose(got, expected, rel_tol=slack, abs_tol=slack)
        else:
            same = got == expected
        return None if same else where and f"{where}{_show(got)} should be {_show(expected)}"
    if got.keys() != expected.keys():
        return f"{where}the keys are {_show(list(got))} and should be {_show(list(expected))}"
    for key in expected:
        found = _first_difference(got[key], expected[key], tolerance, f"{at}[{key!r}]")
        if found is not None:
            return found
    return None


class _Brief(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlist = self.maxtuple = self.maxdict = self.maxset = 12
        self.maxstring = self.maxother = 200

    def repr1(self, x: Any, level: int) -> str:
        plain = _plain(x)
        if isinstance(plain, float):
            return f"{plain:.6g}"
        if plain is x or not isinstance(plain, list):
            return super().repr1(plain, level)
        array = np.array(plain)
        if array.size > 40:
            return f"<shape {list(array.shape)}, starting {self.repr(array.ravel()[:4].tolist())}>"
        return super().repr1(plain, level)


_show = _Brief().repr
