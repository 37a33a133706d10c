"""Replaying updates as CUDA graphs, for the setting ``capture``.

A small update spends most of its time launching kernels from Python, and a graph launches them
all at once. A replay runs no Python, so it is right only while everything that the Python read
stays the same. Three things make sure of that:

- The graphs are dropped when a setting, a hyperparameter or the address of a tensor changes.
- Numbers that change all the time, such as the learning rate, are read through ``variable``.
- A graph's first replay must match the eager update from the same state. With the user's own
  code, so must its second, and its first in each iteration.
"""

import contextlib
import logging
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rlfleet import cuda, nested
from rlfleet.models.custom import has_hooks, is_built_in
from rlfleet.randomness import global_generators
from rlfleet.training.core import AlgorithmCore
from rlfleet.training.learner import Deferred, Learner, Losses, Report
from rlfleet.training.metrics import DIAGNOSTIC
from rlfleet.training.operations.fingerprint import fingerprint
from rlfleet.training.optimizer_set import OptimizerSet

MOST_GRAPHS = 64  # one for each shape of batch. PPO's minibatches vary with its filler steps.
MOST_VARIABLES = 64
HOST_GENERATORS = 3  # Python's, NumPy's, and torch's for the CPU
# cuDNN sums some gradients in an order that varies, so even two eager updates differ a little.
# The losses themselves must be equal.
NORM_TOLERANCE = 1e-3
STEP_TOLERANCE = 1e-2  # as a fraction of how far the update moved each tensor


def make_learner(core: AlgorithmCore, optimizers: OptimizerSet) -> Learner:
    capture = core.config.capture
    obstacle = None
    if not cuda.has_graphs(core.device):
        obstacle = f"the learner is on {core.device.type}, and not on CUDA"
    elif core.team.size > 1:
        obstacle = "several learners exchange their gradients in the middle of each update"
    if capture and obstacle and not core.team.rank:
        _say_why(obstacle)
    if capture is False or obstacle:
        return Learner(core.network, core.device, optimizers, core.team)
    return CapturingLearner(core, optimizers)


class Outputs(NamedTuple):
    names: list[str]
    values: Tensor
    gradients: list[Tensor | None]


class CapturedUpdate:
    """A graph, and the variables that it reads."""

    graph: cuda.Graph

    def __init__(self, device: torch.device) -> None:
        # Allocated now, because a graph may reuse any memory that is allocated during its capture.
        self.slots = torch.zeros(MOST_VARIABLES, dtype=torch.float32, device=device)
        self.variables: list[tuple[Tensor, Callable[[], float]]] = []
        self.written: dict[int, float] = {}
        self.checks = 0
        self.checked_in = 0.0  # the last iteration in which a replay was checked

    def add_variable(self, read: Callable[[], float]) -> Tensor:
        slot = self.slots[len(self.variables)]
        self.variables.append((slot, read))
        return slot

    def replay(self, batch: Any) -> Outputs:
        for i, (slot, read) in enumerate(self.variables):
            value = read()
            if self.written.get(i) != value:
                slot.fill_(value)
                self.written[i] = value
        names, values, gradients = self.graph.replay(batch)
        return Outputs(names, values.clone(), gradients)  # the next replay overwrites the values


class CapturingLearner(Learner):
    """For each shape of batch, one update is eager, the next is checked, and the rest replay."""

    def __init__(self, core: AlgorithmCore, optimizers: OptimizerSet) -> None:
        super().__init__(core.network, core.device, optimizers, core.team)
        self.core = core
        self.parameters = list(optimizers.names)
        self.has_failed = False
        self.inspected_in = 0.0  # an iteration is known by the time at which it began
        self.conditions: Any = None
        self.updates: dict[Hashable, CapturedUpdate | None] = {}
        self.recording: CapturedUpdate | None = None

    def update(self, losses: Losses, owner: str = "") -> None:
        if self.inspected_in != self.core.metrics.began or not self.core.iterating:
            self._inspect()
        home = getattr(getattr(losses, "function", None), "__module__", "")
        is_allowed = self.core.config.capture or self.is_built_in and home.startswith("rlfleet.")
        if is_allowed and not self.has_failed and _is_replayable(losses):
            outputs, was_replayed = self._update(losses, owner)  # type: ignore[arg-type]
            for parameter, gradient in zip(self.parameters, outputs.gradients, strict=True):
                parameter.grad = gradient
            if not self.steps_in_graph:
                self.step(outputs.values, owner)
            self.reports.append(Report(outputs.names, outputs.values, self.version))
            self.version += 1
        else:
            super().update(losses, owner)
            was_replayed = False
        known = {f"{DIAGNOSTIC}captured": float(was_replayed)}
        self.reports[-1] = self.reports[-1]._replace(known=known)

    def variable(self, read: Callable[..., float]) -> Tensor:
        return self.recording.add_variable(read) if self.recording else super().variable(read)

    def _inspect(self) -> None:
        """Once in each iteration, look for code that the user has added, and for tensors."""
        core = self.core
        self.inspected_in = core.metrics.began
        attributes = core.__dict__
        networks = [value for value in attributes.values() if isinstance(value, nn.Module)]
        self.modules = [module for network in networks for module in network.modules()]
        self.tensors = [value for value in attributes.values() if isinstance(value, Tensor)]
        self.tensors += [x for n in networks for x in (*n.parameters(), *n.buffers())]
        # An optimiser's own Python, or that of its hooks, runs after each replay.
        hooks = [v for o in self.optimizers.values() for k, v in vars(o).items() if "step_p" in k]
        self.steps_in_graph = self.steps_on_device and not any(hooks)
        self.is_built_in = (
            core.__class__.__module__.startswith("rlfleet.")
            and not any(callable(getattr(core.__class__, name, None)) for name in attributes)
            and all(map(is_built_in, networks))
            and self.steps_in_graph
        )
        self.structure = [(id(m), m.training, has_hooks(m)) for m in self.modules]

    def _conditions(self) -> Any:
        """Everything that a graph depends on, apart from its batch and its variables."""
        config = self.core.config
        settings = [getattr(config, name) for name in config.live_names]
        groups = [
            [(k, v) for k, v in group.items() if k not in ("params", "lr", "initial_lr")]
            for group in self.optimizers.groups()
        ]
        return (
            [repr(value) if nested.is_plain(value) else id(value) for value in settings],
            (groups, list(map(id, self.optimizers.groups())), self.max_grad_norm)
            if self.steps_in_graph
            else None,
            [(x.data_ptr(), x.requires_grad) for x in self._state()],
            self.structure,
        )

    def _state(self) -> list[Tensor]:
        """The tensors that outlive an update."""
        optimizers = self.optimizers.values() if self.steps_in_graph else ()
        moments = [x for o in optimizers for state in o.state.values() for x in state.values()]
        return [self.poison, *self.tensors, *moments]

    def _update(self, losses: Deferred, owner: str) -> tuple[Outputs, bool]:
        """Return the update's outputs, and whether they came from a replay."""
        conditions = self._conditions()
        if conditions != self.conditions:
            self.conditions = conditions
            self.updates = {}
            self.recorder = cuda.Recorder(self.device)

        def work(batch: Any) -> Outputs:
            names, values = self.backward(losses.function(batch), owner)
            if self.steps_in_graph:
                self.step(values, owner)
            return Outputs(names, values, [parameter.grad for parameter in self.parameters])

        layout = tuple((path, x.shape, x.dtype) for path, x in nested.named_leaves(losses.batch))
        key = getattr(losses.function, "__func__", losses.function), owner, layout
        if key not in self.updates:
            if len(self.updates) >= MOST_GRAPHS:
                del self.updates[next(iter(self.updates))]
            self.updates[key] = None
            with self.recorder.warming_up():
                return work(losses.batch), False
        captured = self.updates[key]
        is_proven = captured and captured.checks > 1 and captured.checked_in == self.inspected_in
        if captured and (self.is_built_in or is_proven):
            return captured.replay(losses.batch), True
        return self._checked(work, losses.batch, key), False

    def _checked(self, work: Callable[[Any], Outputs], batch: Any, key: Hashable) -> Outputs:
        """Update eagerly, and then test a replay from the same state. The eager result is kept."""
        before = self._copy_state()
        with self.recorder.warming_up():
            expected = work(batch)
        after = self._copy_state()
        try:
            captured = self.updates[key] or self._capture(work, batch)
            self._set_state(*before)
            found = captured.replay(batch)
            _require_same(found, expected, self._state(), before[0], after[0])
            captured.checks += 1
            captured.checked_in = self.inspected_in
            self.updates[key] = captured
        except cuda.CaptureFailed as error:
            self.has_failed = True
            self.updates = {}
            _say_why(str(error))
        finally:
            self._set_state(*after)
        return expected

    def _capture(self, work: Callable[[Any], Outputs], batch: Any) -> CapturedUpdate:
        captured = CapturedUpdate(self.device)
        if not any(self.updates.values()):  # a pool of memory ends with the last of its graphs
            self.recorder = cuda.Recorder(self.device)
        self.recording = captured
        try:
            with _refusing_host_randomness(self.core.rng):
                captured.graph = self.recorder.capture(work, batch)
        finally:
            self.recording = None
        return captured

    def _copy_state(self) -> tuple[list[Tensor], Tensor]:
        return [x.detach().clone() for x in self._state()], cuda.generator_state(self.device)

    def _set_state(self, tensors: list[Tensor], generator: Tensor) -> None:
        for tensor, value in zip(self._state(), tensors, strict=False):
            tensor.detach().copy_(value)
        cuda.set_generator_state(self.device, generator)


def _is_replayable(losses: Losses) -> bool:
    """A graph can take only tensors on its device from a batch."""
    if not isinstance(losses, Deferred) or losses.was_read:
        return False
    return all(isinstance(x, Tensor) and not x.is_cpu for x in nested.leaves(losses.batch))


def _require_same(
    found: Outputs, expected: Outputs, now: list[Tensor], before: list[Tensor], after: list[Tensor]
) -> None:
    if len(before) != len(after) or found.names != expected.names:
        raise cuda.CaptureFailed("the updates do not all use the same parameters and losses")
    *losses, norms = zip(found.values, expected.values, strict=True)
    agree = [torch.isclose(*pair, rtol=0, atol=0, equal_nan=True) for pair in losses]
    agree.append(torch.isclose(*norms, rtol=NORM_TOLERANCE, equal_nan=True))
    for replayed, old, new in zip(now, before, after, strict=True):
        error = (replayed.detach().double() - new).nan_to_num().norm()
        change = (new.double() - old).nan_to_num().norm()
        agree.append((error <= STEP_TOLERANCE * change).to(found.values.device))
    if not torch.stack(agree).all():
        raise cuda.CaptureFailed(
            "a replay gave another result than the eager update. The loss or the model may read a "
            "Python number that changes"
        )


@contextlib.contextmanager
def _refusing_host_randomness(rng: np.random.Generator) -> Iterator[None]:
    """A number that the host draws would be the same in every replay. Any such draw is undone."""

    generators = global_generators()[:HOST_GENERATORS]
    before = [generator.get_state() for generator in generators]
    rng_before = rng.bit_generator.state
    try:
        yield
    finally:
        after = [generator.get_state() for generator in generators]
        has_drawn = rng.bit_generator.state != rng_before or fingerprint(before) != fingerprint(
            after
        )
        rng.bit_generator.state = rng_before
        for generator, state in zip(generators, before, strict=True):
            generator.set_state(state)
    if has_drawn:
        raise cuda.CaptureFailed("the loss or the model draws random numbers on the CPU")


def _say_why(reason: str) -> None:
    logging.getLogger("rlfleet").warning(f"Updates run eagerly, without a CUDA graph: {reason}.")
