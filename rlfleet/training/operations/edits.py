"""Noticing what a user has changed between two iterations, so that it takes effect or raises."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from rlfleet.errors import BadInput
from rlfleet.training.core import AlgorithmCore
from rlfleet.training.optimizer_set import Hyperparameters

_LOADED = "_rlfleet_loaded"  # the attribute that marks a module whose load_state_dict has run


class EditTracker:
    """Compares a run with the state in which its last iteration left it.

    Args:
        check_memory: Raises if the settings need more memory than there is.
        normalization_chosen: Whether the user gave ``normalize_obs``, in place of its default.
    """

    def __init__(
        self, core: AlgorithmCore, check_memory: Callable[[], None], normalization_chosen: bool
    ) -> None:
        self.core = core
        self.check_memory = check_memory
        self.normalization_chosen = normalization_chosen
        self.last = core.snapshot()
        self.applied = self.last.settings
        self.modules = list(core.network.modules())
        self.parts = list(map(id, (*self.modules, *core.network.parameters())))
        for module in self.modules:
            if not isinstance(module, torch.jit.ScriptModule):
                module.register_load_state_dict_post_hook(_mark_as_loaded)
        # An edit such as config.env_kwargs["level"] = 2 assigns no attribute, so we keep copies.
        self.fixed = {}
        for name, value in core.config.values().items():
            if type(value) in (dict, list) and name not in core.config.live_names:
                self.fixed[name] = _copied(value)
                vars(core.config)[name] = _copied(value)

    def begin_iteration(self) -> bool:
        """Apply the edits, and return whether the workers need a new snapshot."""
        core = self.core
        if list(map(id, (*core.network.modules(), *core.network.parameters()))) != self.parts:
            raise BadInput(
                "algo.network, or one of its layers, has been replaced, but the optimiser and the "
                "workers still have the old one. Load new weights into it with load_state_dict, "
                "or pass your network as model=."
            )
        new_policy = self.reconcile()
        new_settings = self._settings_differ(self.last.settings)
        if self._settings_differ(self.applied):
            self.check_memory()
            self.apply_settings()
        return new_policy or new_settings or core.metrics.era != self.last.era

    def end_iteration(self) -> None:
        core = self.core
        is_current = core.published.version == core.learner.version
        self.last = core.published if is_current else core.snapshot()
        for module in self.modules:
            vars(module).pop(_LOADED, None)

    def reconcile(self) -> bool:
        """Keep the run true to the user's edits. Return whether the policy has changed."""
        core = self.core
        for name, value in self.fixed.items():
            if vars(core.config)[name] != value:
                vars(core.config)[name] = _copied(value)
                raise core.config.cannot_change(name)
        weights = core.learner.weights(copy=False).items()
        edited = not all(np.array_equal(w, self.last.weights.get(name, ())) for name, w in weights)
        was_loaded = sum(vars(module).pop(_LOADED, 0) for module in self.modules)
        if edited and was_loaded and not core.team.rank:
            core.metrics.note_new_weights()
        normalizer = core.network.observation_normalizer
        is_empty = normalizer and not any(m and m.count for m in normalizer.moments)
        if edited and is_empty and not (self.normalization_chosen or core.metrics.env_steps):
            logging.getLogger("rlfleet").warning(
                "The weights were set while the normaliser was still empty, so they expect raw "
                "observations, and normalize_obs is now off. Pass normalize_obs=True to keep it."
            )
            core.network.observation_normalizer = normalizer = None
        vars(core.config)["normalize_obs"] = normalizer is not None
        return edited or normalizer is not self.last.normalizer

    def apply_settings(self) -> None:
        core = self.core
        core.learner.optimizers.configure(hyperparameters(core))
        core.learner.max_grad_norm = core.config.max_grad_norm
        self.applied = core.snapshot().settings

    def _settings_differ(self, settings: Any) -> bool:
        """Only plain values are compared, because others may not support ``!=``."""
        now = vars(self.core.config)
        return any(type(now[k]) is not type(old) or now[k] != old for k, old in settings.items())


def hyperparameters(core: AlgorithmCore) -> Hyperparameters:
    adam = {"betas": (core.config.momentum, 0.999), "eps": core.config.adam_epsilon}
    return {group: {"lr": lr, **adam} for group, lr in core.learning_rates().items()}


def _mark_as_loaded(module: nn.Module, incompatible_keys: Any) -> None:
    vars(module)[_LOADED] = True


def _copied(value: Any) -> Any:
    """A copy of the dicts and lists in ``value``, which shares everything else with it."""
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return list(map(_copied, value)) if type(value) is list else value
