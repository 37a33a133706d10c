"""Checks that an agent learns, that tensors are on the right device, or that an answer is right."""

import importlib
from typing import TYPE_CHECKING, Any

# Names load on first use, so that checking an exercise needs no torch.
_HOMES = {
    "LearnedTooLittle": "learning",
    "MisplacedTensor": "devices",
    "RanTooSlowly": "learning",
    "assert_learns": "learning",
    "count_waits": "simulated_cuda",
    "device_guard": "devices",
    "exercise": "exercises",
    "expect": "exercises",
}
__all__ = list(_HOMES)

if TYPE_CHECKING:
    from rlfleet.testing.devices import MisplacedTensor as MisplacedTensor
    from rlfleet.testing.devices import device_guard as device_guard
    from rlfleet.testing.exercises import exercise as exercise
    from rlfleet.testing.exercises import expect as expect
    from rlfleet.testing.learning import LearnedTooLittle as LearnedTooLittle
    from rlfleet.testing.learning import RanTooSlowly as RanTooSlowly
    from rlfleet.testing.learning import assert_learns as assert_learns
    from rlfleet.testing.simulated_cuda import count_waits as count_waits


def __getattr__(name: str) -> Any:
    if name in _HOMES.values():
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
