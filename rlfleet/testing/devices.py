"""A stand-in for a GPU, so that a machine without one can catch a misplaced tensor.

Tensors on torch's ``meta`` device have shapes but no values. The guard attaches CPU memory to
each one, checks every operation against CUDA's rules, and then runs it on that memory. During a
capture, it records the operation too.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rlfleet import nested
from rlfleet._torch_private import COPIES, INDEXING, ON_LISTS, TO_COPY, DispatchMode, parameters_of
from rlfleet.cuda import STAND_IN, guarded
from rlfleet.testing.recording import draws_random_numbers
from rlfleet.testing.simulated_cuda import simulated_cuda, state
from rlfleet.testing.stand_in import CPU, is_pinned, mark_pinned, on_device, on_host, run_on_cpu
from rlfleet.testing.waits import copies_pageable_memory, waits_for_device

_BACKWARD = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray)


class MisplacedTensor(RuntimeError):
    """An operation got tensors on two devices, and CUDA would have refused it."""


@contextlib.contextmanager
def device_guard() -> Iterator[torch.device]:
    """Provide a simulated second device that refuses what CUDA would refuse.

    Use it wherever you would use ``"cuda"``::

        with device_guard() as device, rlfleet.PPO(env, model=model, device=device) as algo:
            algo.training_iteration()

    Mixing its tensors with the CPU's raises ``MisplacedTensor``, a ``RuntimeError``, and
    ``.numpy()`` raises ``TypeError``. Copies, CPU scalars and CPU indices pass, as on CUDA.

    Inside the block, ``torch.cuda``'s graphs, streams, events and generator state belong to this
    device, and CPU tensors can be pinned. ``torch.cuda.graph`` records operations, and fails at
    a wait or a copy of pageable memory, as CUDA does. A replay runs none of the Python. See also
    :func:`count_waits`.

    The numbers are computed at once by the CPU's kernels, with the CPU's random generator. So the
    guard cannot show speed, a race between streams, ``autocast``, or graphs that overwrite each
    other in a shared pool. The device is named ``meta``, and works only inside the block and in
    the thread that entered it. Make a ``torch.optim`` optimiser after moving its network. Call
    ``.cpu()`` before ``print`` or ``torch.testing.assert_close``, which skip meta values.
    """
    token = guarded.set(True)
    try:
        with simulated_cuda(), _Calls(), _Operations():
            yield STAND_IN
    finally:
        guarded.reset(token)


class _Calls(TorchFunctionMode):
    """Handles the calls that torch answers, or strips of values, before any operation runs."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func == Tensor.is_meta.__get__:  # type: ignore[attr-defined]
            return False
        if func is Tensor.data_ptr and on_device(args[0]):
            offset = args[0].storage_offset() * args[0].element_size()
            return args[0].untyped_storage().data_ptr() + offset
        if func is Tensor.is_pinned:
            return is_pinned(args[0])
        if func is Tensor.pin_memory:
            return _pinned(args[0])
        if kwargs.get("pin_memory"):
            return _pinned(func(*args, **kwargs | {"pin_memory": False}))
        if func in _BACKWARD:
            state().start_backward([x for x in nested.leaves(args[0]) if on_device(x)])
        if func in (*_FROM_DATA, Tensor.new_tensor):
            first = args[0] if args else None
            device = kwargs.get("device") or getattr(first, "device", CPU)
            if torch.device(device).type == STAND_IN.type and not (
                func in _FROM_DATA and isinstance(first, Tensor)
            ):
                made = func(*args, **kwargs | {"device": CPU})
                return made.detach().to(STAND_IN).requires_grad_(made.requires_grad)
        if func in (Tensor.__getitem__, Tensor.__setitem__) and on_device(args[0]):
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            args = (args[0], tuple(map(_index_on_cpu, index)), *args[2:])
            if len(args) == 3 and not isinstance(args[2], Tensor):
                args = (*args[:2], torch.tensor(args[2], dtype=args[0].dtype))
        return func(*args, **kwargs)


def _pinned(tensor: Tensor) -> Tensor:
    if on_device(tensor):
        raise RuntimeError("Only CPU tensors can be pinned, and this one is on the device.")
    return tensor if is_pinned(tensor) else mark_pinned(tensor.clone())


def _index_on_cpu(index: Any) -> Any:
    if isinstance(index, Tensor) or not hasattr(index, "__len__"):
        return index
    return torch.tensor(index) if len(index) else torch.zeros(0, dtype=torch.int64)


class _Operations(DispatchMode):
    """Intercepts each elementary torch operation, in the forward and the backward pass."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not any(map(on_device, nested.leaves((args, kwargs)))):
            return func(*args, **kwargs)
        with self:  # inference mode does not decompose compound operations itself
            if torch.is_inference_mode_enabled():
                result = func.decompose(*args, **kwargs)
                if result is not NotImplemented:
                    return result
        names = [parameter.name for parameter in parameters_of(func)]
        given = dict(zip(names, args, strict=False)) | kwargs
        _check_placement(func, given)
        _check_capture(func, given)
        recording = state().recording
        if recording is None:
            return run_on_cpu(func, args, kwargs)
        args, kwargs = nested.map_leaves(functools.partial(_frozen, func), (args, kwargs))
        return run_on_cpu(functools.partial(recording.record, func), args, kwargs)


def _frozen(func: Any, value: Any) -> Any:
    """A graph keeps the value of a CPU scalar, but the address of pinned memory that it copies."""
    is_copied = func.overloadpacket.__name__ in (*COPIES, TO_COPY)
    return value.clone() if on_host(value) and not is_copied else value


def _check_capture(func: Any, given: dict[str, Any]) -> None:
    """Count a wait, and refuse what cannot be captured, or cannot follow a failed capture."""
    device = state()
    if device.recording and copies_pageable_memory(func, given):
        raise RuntimeError(
            "Cannot copy between CPU and CUDA tensors during CUDA graph capture unless the CPU "
            "tensor is pinned. Please use tensor.pin_memory() or allocate the tensor with "
            "pin_memory=True."
        )
    if waits_for_device(func, given):
        device.wait(func.overloadpacket.__name__)
    if draws_random_numbers(func):
        device.draw()


def _check_placement(func: Any, given: dict[str, Any]) -> None:
    name = func.overloadpacket.__name__
    if given.get("generator") is not None:
        raise MisplacedTensor(f"{name} was given a CPU generator, for numbers on the device.")
    tensors = [(path, x) for path, x in _arguments(given) if isinstance(x, Tensor)]
    if name in COPIES or not any(on_device(x) for _, x in tensors):
        return
    written = [p.name for p in parameters_of(func) if p.alias_info and p.alias_info.is_write]
    for path, tensor in tensors:
        is_index = name in INDEXING and path.startswith("indices")
        # A CPU scalar can be a kernel's argument, but not its output, nor a part of a stack.
        alone = "[" not in path or name.startswith(ON_LISTS)
        is_scalar = tensor.ndim == 0 and alone and path.partition("[")[0] not in written
        if not (on_device(tensor) or is_index or is_scalar):
            places = [f"{p} {list(x.shape)} on {x.device}" for p, x in tensors[:6]]
            raise MisplacedTensor(
                f"Expected all tensors to be on the same device, but {name} got {path} on the "
                f"CPU. Move it, or make it with device=... The arguments: {', '.join(places)}."
            )


def _arguments(given: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in given.items():
        yield from nested.named_leaves(value, name)
