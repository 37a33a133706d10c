"""Every private name of torch's that the package uses. tests/test_private_names.py watches them.

This module imports torch, so import it only from code that needs torch anyway.
"""

import contextlib
import io
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.utils import parametrize
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

# The device guard must know which elementary operations may mix devices, and what they are called.
COPIES = ("copy_", "_foreach_copy_")
INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
ON_LISTS = "_foreach"  # The prefix of operations that treat each tensor of a list separately.
TO_COPY = "_to_copy"  # What ``to`` and ``cpu`` become.
# CUDA's kernels for these read one argument on the host, although no tag of torch's says so.
READ_ON_HOST = {
    "normal": "std",
    "masked_fill": "value",
    "masked_fill_": "value",
    "index_fill": "value",
    "index_fill_": "value",
    "_linalg_check_errors": "info",
}


class DispatchMode(TorchDispatchMode):
    """The only hook that sees the operations of a backward pass too."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports its compiler, which takes seconds.


def changes_to(tensor: torch.Tensor) -> int:
    """Count the changes in place to a tensor and its views. Inference mode keeps no count."""
    return 0 if tensor.is_inference() else tensor._version


def parameters_of(operation: Any) -> list[Any]:
    """Return an operation's parameters, which also say whether it writes to them."""
    return operation._schema.arguments


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """Run operations directly, unseen by any function mode or dispatch mode."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give an existing attribute another value for the length of the block."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextlib.contextmanager
def optimisers_accepting(device_type: str) -> Iterator[None]:
    """Let ``torch.optim``'s ``fused=True`` and ``capturable=True`` accept another device."""

    def extended(supported: Callable[..., list[str]]) -> Callable[..., list[str]]:
        return lambda *args, **kwargs: [*supported(*args, **kwargs), device_type]

    modules = [sys.modules[name] for name in list(sys.modules) if name.startswith("torch.optim.")]
    with contextlib.ExitStack() as stack:
        for name in "_get_fused_kernels_supported_devices", "_get_capturable_supported_devices":
            for module in modules:
                if name in vars(module):
                    stack.enter_context(replaced(module, name, extended(vars(module)[name])))
        yield


def in_rpc_group() -> bool:
    """Whether this process has called ``init_rpc`` and has not yet shut RPC down."""
    rpc = sys.modules.get("torch.distributed.rpc")  # A later torch may not have it.
    return rpc is not None and rpc.is_available() and rpc._is_current_rpc_agent_set()


@contextlib.contextmanager
def as_first_rpc_group() -> Iterator[None]:
    """Reset torch's count of RPC groups, since ``init_rpc`` hangs if the ranks' counts differ."""
    from torch.distributed import rpc

    gathers = rpc.api._all_gather_sequence_id
    before = rpc._init_counter, dict(gathers)
    rpc._init_counter = -1
    gathers.clear()
    try:
        yield
    finally:
        gathers.clear()
        gathers.update(before[1])
        rpc._init_counter = before[0]


def tcp_only_options(**options: Any) -> Any:
    """Options that keep RPC to TCP, because its shared-memory transport busy-waits on a core."""
    from torch.distributed import rpc

    return rpc.TensorPipeRpcBackendOptions(**options, _transports=["uv"], _channels=["basic"])


def replace_rendezvous(**handlers: Callable[..., Any]) -> None:
    """Set handlers by URL scheme. ``register_rendezvous_handler`` cannot replace one."""
    from torch.distributed.rendezvous import _rendezvous_handlers  # Some builds lack it.

    _rendezvous_handlers.update(handlers)


def reduce_unpicklable(obj: Any) -> tuple[Any, ...] | None:
    """Tell ``pickle`` how to rebuild the parts of a model that torch refuses to pickle."""
    part: Any = obj  # torch's annotations do not describe these objects.
    if isinstance(obj, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        return torch.jit.load, (io.BytesIO(part.save_to_buffer()),)
    if isinstance(obj, torch.nn.Module) and parametrize.is_parametrized(obj):
        plain: Any = parametrize.type_before_parametrizations(obj)
        with torch.no_grad():  # An RNN computes its weights here, and keeps them.
            return _parametrized, (plain, list(part.parametrizations)), plain.__getstate__(obj)
    # Unwrap a compiled function. A decorator around one copies the attribute, but has another id.
    if isinstance(obj, types.FunctionType) and vars(obj).get("_torchdynamo_wrapper_id") == id(obj):
        return _same, (vars(obj)["_torchdynamo_orig_callable"],)
    return None


def _parametrized(plain: Any, names: list[str]) -> Any:
    """Return an empty module. ``register_parametrization`` would recompute its tensors."""
    module = plain.__new__(plain)
    parametrize._inject_new_class(module)
    for name in names:
        parametrize._inject_property(module, name)
    return module


def _same(value: Any) -> Any:
    return value
