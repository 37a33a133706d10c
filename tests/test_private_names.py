"""An upgrade of torch or Ray that moves a private name fails here, and not in a reader's run."""

import ast
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.distributed import rpc

import rlfleet
from rlfleet import _torch_private

PACKAGE = Path(rlfleet.__file__).parent


def test_torch_has_the_operations_that_the_guard_knows_by_name():
    names = *_torch_private.COPIES, *_torch_private.INDEXING, f"{_torch_private.ON_LISTS}_add"
    names += (_torch_private.TO_COPY,)
    assert [name for name in names if not hasattr(torch.ops.aten, name)] == []


@pytest.mark.parametrize(("name", "argument"), _torch_private.READ_ON_HOST.items())
def test_each_argument_that_cuda_reads_on_the_host_is_a_tensor_in_some_overload(name, argument):
    packet = getattr(torch.ops.aten, name)
    overloads = [_torch_private.parameters_of(getattr(packet, o)) for o in packet.overloads()]
    assert (argument, "Tensor") in {(p.name, str(p.type)) for each in overloads for p in each}


def test_no_mode_sees_an_operation_without_modes():
    class Refuse(_torch_private.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            pytest.fail(f"The mode saw {func}.")

    with torch.device("meta"), Refuse(), _torch_private.without_modes():
        assert torch.ones(2).tolist() == [1, 1]


@pytest.mark.parametrize("option", ["fused", "capturable"])
def test_optimisers_accept_another_device_only_inside_the_block(option):
    def step():
        weight = torch.ones(2, device="meta", requires_grad=True)
        weight.grad = torch.ones_like(weight)
        torch.optim.Adam([weight], **{option: True}).step()

    with _torch_private.optimisers_accepting("meta"):
        step()
    with pytest.raises((RuntimeError, AssertionError), match="supported devices"):
        step()


def test_an_operation_names_its_parameters_and_the_one_that_it_writes():
    parameters = _torch_private.parameters_of(torch.ops.aten.add_.Tensor)
    written = {p.name: bool(p.alias_info and p.alias_info.is_write) for p in parameters}
    assert written == {"self": True, "other": False, "alpha": False}


def test_the_dispatch_mode_sees_a_backward_pass_without_importing_the_compiler():
    code = """
import sys, torch
from rlfleet._torch_private import DispatchMode
class Log(DispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        print(func)
        return func(*args, **kwargs or {})
y = torch.ones((), requires_grad=True).sin()
with Log():
    y.backward()
assert "torch._dynamo" not in sys.modules
"""
    assert "aten.cos" in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_a_change_through_a_view_counts_as_a_change_to_its_tensor():
    tensor = torch.zeros(2)
    tensor[0].add_(1)
    assert _torch_private.changes_to(tensor) == 1
    with torch.inference_mode():
        assert _torch_private.changes_to(torch.zeros(2)) == 0


def test_a_process_starts_in_no_rpc_group():
    assert _torch_private.in_rpc_group() is False


def test_torch_counts_groups_where_the_back_end_resets_the_count(monkeypatch):
    assert "_init_counter" in inspect.getsource(rpc.init_rpc)
    assert "_all_gather_sequence_id" in inspect.getsource(rpc.api._all_gather)
    monkeypatch.setattr(rpc, "_init_counter", 5)
    monkeypatch.setitem(gathers := rpc.api._all_gather_sequence_id, "earlier", 2)
    with _torch_private.as_first_rpc_group():
        assert (rpc._init_counter, gathers) == (-1, {})
    assert (rpc._init_counter, gathers["earlier"]) == (5, 2)


def test_tensorpipe_can_be_kept_to_tcp():
    parameters = inspect.signature(rpc.TensorPipeRpcBackendOptions.__init__).parameters
    assert {"_transports", "_channels"} <= set(parameters)
    assert _torch_private.tcp_only_options(rpc_timeout=7).rpc_timeout == 7


def test_a_rendezvous_handler_can_be_replaced(monkeypatch):
    handlers = sys.modules["torch.distributed.rendezvous"]._rendezvous_handlers
    monkeypatch.setitem(handlers, "env", handlers["env"])  # so that it is put back
    _torch_private.replace_rendezvous(env=lambda url, **_: "ours")
    assert torch.distributed.rendezvous("env://") == "ours"


def test_a_parametrized_module_can_be_rebuilt():
    layer = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(2, 2))
    make, arguments, state = _torch_private.reduce_unpicklable(layer)
    (twin := make(*arguments)).__setstate__(state)
    assert torch.equal(twin.weight, layer.weight)


def test_a_compiled_function_gives_up_the_one_that_it_wraps():
    def double(x):
        return 2 * x

    _, arguments = _torch_private.reduce_unpicklable(torch.compile(double, backend="eager"))
    assert arguments == (double,)


@pytest.mark.parametrize(
    ("name", "user"),
    [
        ("listen_error_messages", "worker"),
        ("_temp_dir", "worker"),
        ("ray_constants.ENABLE_RAY_CLUSTER", "services"),
        ("ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV", "worker"),
        ("self.start_api_server(", "node"),
        ("self.start_monitor(", "node"),
        ("self.start_log_monitor(", "node"),
    ],
)
def test_ray_still_uses_each_name_that_the_back_end_sets(name, user):
    from rlfleet.workers.backends.ray import ray

    assert name in inspect.getsource(getattr(ray._private, user))


def test_ray_is_not_started_if_a_name_has_moved(monkeypatch, tmp_path):
    from rlfleet.workers.backends.ray import _ray_private, ray

    monkeypatch.setattr(ray, "init", lambda *a, **k: pytest.fail("Ray started."))
    monkeypatch.delattr(_ray_private.node.Node, "start_monitor")
    before = _ray_private.node.Node.start_api_server
    with pytest.raises(AttributeError, match="start_monitor"):
        _ray_private.start_local(1, str(tmp_path))
    assert _ray_private.node.Node.start_api_server is before


def test_no_other_module_uses_a_private_name_of_torch_or_ray_or_a_mock():
    pattern = re.compile(r"unittest\b|(torch|ray|rpc)(\.\w+)*\._(?!_)")
    found = []
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            names = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names = [prefix + alias.name for alias in node.names]
            found += [path.name for name in names if pattern.match(name)]
    assert set(found) == {"_torch_private.py", "_ray_private.py"}
