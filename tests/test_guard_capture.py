"""CUDA graphs and waits on the simulated device. Where CUDA exists, the same tests run on it.

reference/cuda_behaviour.json records what an H100 did with each of the probes below.
"""

import contextlib
import copy
import json
import pickle
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Categorical, Normal
from torch.optim.adam import adam

from rlfleet.testing import count_waits, device_guard

H100 = json.loads((Path(__file__).parent / "reference" / "cuda_behaviour.json").read_text())
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no CUDA device")
pytestmark = pytest.mark.filterwarnings(
    "ignore:The CUDA Graph is empty",
    "ignore:This instance was constructed with capturable",
    "ignore:Synchronization debug mode",
)


@pytest.fixture(params=["guard", pytest.param("cuda", marks=needs_cuda)])
def device(request):
    real = contextlib.nullcontext(torch.device("cuda"))
    with device_guard() if request.param == "guard" else real as device:
        yield device


@pytest.fixture
def stand_in():
    with device_guard() as device:
        yield device


def capture(function, warm_up=True):
    """Return a graph of the function, and its outputs."""
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream()
    if warm_up:
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            function()
        torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph, stream=stream):
        outputs = function()
    return graph, outputs


def repair(stream):
    torch.cuda.set_stream(stream)
    capture(lambda: None, warm_up=False)


def probes(device):
    gru = nn.GRUCell(4, 4).to(device)
    lstm = nn.LSTM(4, 4).to(device)
    norm = nn.BatchNorm1d(4).to(device)
    table = nn.Embedding(4, 3).to(device)
    host = torch.ones(4)
    pinned = torch.ones(4).pin_memory()
    one_hot = nn.functional.one_hot

    def in_autocast(x):
        # Autocast does not apply to the simulated device, and warns where there is no CUDA.
        with warnings.catch_warnings(action="ignore"), torch.autocast("cuda", torch.bfloat16):
            return x @ x.T

    def normal(x):
        return Normal(x, x.exp(), validate_args=False)

    return {
        "arithmetic": lambda x: (2 * x).tanh().sum(0),
        "item": lambda x: x * x.sum().item(),
        "if on a tensor": lambda x: x if x.sum() > 0 else -x,
        "cpu": lambda x: x.cpu().to(device),
        "read with a boolean mask": lambda x: x[x > 0].sum(),
        "write a scalar with a boolean mask": lambda x: x.clone().index_put_(
            (x > 0,), torch.zeros((), device=device)
        ),
        "masked_fill": lambda x: x.masked_fill(x > 0, 0.0),
        "where with a Python scalar": lambda x: torch.where(x > 0, x, -1e30),
        "nonzero": lambda x: x.nonzero().sum(),
        "unique": lambda x: x.unique().sum(),
        "index with a device tensor": lambda x: x[x.argmax(1)],
        "index with a 0-d device tensor": lambda x: x[x[0].argmax()],
        "index with a Python list": lambda x: x[:, [0, 2]],
        "torch.tensor of a scalar on the device": lambda x: x * torch.tensor(2.0, device=device),
        "torch.full on the device": lambda x: x * torch.full((), 2.0, device=device),
        "a 0-d CPU tensor as an operand": lambda x: x * torch.tensor(2.0),
        "copy from pageable memory": lambda x: x * host.to(device),
        "copy from pageable memory, non_blocking": lambda x: x * host.to(device, non_blocking=True),
        "copy from pinned memory, non_blocking": lambda x: x * pinned.to(device, non_blocking=True),
        "one_hot with num_classes": lambda x: one_hot(x.argmax(1), 4),
        "one_hot without num_classes": lambda x: one_hot(x.argmax(1)).sum(),
        "Categorical": lambda x: Categorical(logits=x).entropy(),
        "Categorical, validate_args=False": lambda x: Categorical(
            logits=x, validate_args=False
        ).entropy(),
        "Normal.rsample, validate_args=False": lambda x: normal(x).rsample(),
        "Normal.sample, validate_args=False": lambda x: normal(x).sample(),
        "multinomial": lambda x: torch.multinomial(x.softmax(1), 1) + torch.rand((), device=device),
        "randn_like": torch.randn_like,
        "randperm": lambda x: x[torch.randperm(8, device=device)],
        "NumPy noise as a Python float": lambda x: x + next(noise),
        "topk and sort": lambda x: x.topk(2).values + x.sort().values[:, :2],
        "GRUCell": gru,
        "LSTM": lambda x: lstm(x)[0],
        "BatchNorm": norm,
        "Embedding, with backward": lambda x: torch.autograd.grad(
            table(x.argmax(1)).sum(), table.weight
        )[0],
        "autocast": in_autocast,
    }


noise = iter(np.random.default_rng(0).random(100).tolist())


def first_line(error):
    return f"{type(error).__name__}: {str(error).splitlines()[0][:150]}"


def waits(function, x):
    if x.device.type != "cuda":
        with count_waits() as found:
            function(x)
        return bool(found)
    function(x)
    torch.cuda.set_sync_debug_mode("error")
    try:
        function(x)
    except RuntimeError:
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


def try_randn(device):
    try:
        torch.randn(2, device=device).sum().item()
    except RuntimeError as error:
        return first_line(error)
    return "randn works"


def under_capture(function, x):
    before = torch.cuda.current_stream()
    try:
        graph, y = capture(lambda: function(x))
    except RuntimeError as error:
        found = {"capture": first_line(error.__context__ or error)}
        found["stream_restored"] = torch.cuda.current_stream() == before
        torch.cuda.set_stream(before)
        found["afterwards"] = try_randn(x.device)
        if found["afterwards"] != "randn works":
            repair(before)
            found["after_a_good_capture"] = try_randn(x.device)
        return found
    x.copy_(torch.randn_like(x))
    graph.replay()
    first = y.clone()
    graph.replay()
    if torch.allclose(first.float(), function(x).float(), atol=1e-5):
        return {"capture": "works", "replay": "equals eager"}
    replay = "frozen" if torch.equal(first, y) else "new random numbers"
    return {"capture": "works", "replay": replay}


@pytest.mark.parametrize("name", H100["probes"])
def test_each_probe_does_what_it_did_on_an_h100(device, name):
    torch.manual_seed(0)
    function = probes(device)[name]
    x = torch.randn(8, 4, device=device)
    found = {"synchronises": waits(function, x)} | under_capture(function, x)
    assert found == H100["probes"][name]


def test_capture_changes_no_tensor_and_each_replay_does(device):
    counter = torch.zeros((), device=device)
    norm = nn.BatchNorm1d(1, momentum=0.5).to(device)
    x = torch.full((2, 1), 8.0, device=device)
    graph, _ = capture(lambda: (counter.add_(1), norm(x)))
    assert (counter.item(), norm.running_mean.item()) == (1, 4)  # The warm-up did this much.
    graph.replay()
    graph.replay()
    assert (counter.item(), norm.running_mean.item()) == (3, 7)


def test_outputs_hold_nothing_before_the_first_replay(stand_in):
    x = torch.ones(2, device=stand_in)
    _, y = capture(lambda: x + 1)
    assert y.isnan().all()


def test_a_replay_runs_no_python_and_overwrites_its_last_outputs(device):
    x = torch.ones(2, 2, device=device)
    calls = []

    def function():
        calls.append(1)
        return (2 * x).t_().unsqueeze_(0)[0, 1]

    graph, y = capture(function)
    for value in 3, 5:
        x[0].fill_(value)
        graph.replay()
        assert y.tolist() == [2 * value, 2]
    assert len(calls) == 2


def test_a_replay_freezes_numbers_and_addresses_but_not_what_is_stored_there(device):
    factors = {
        "float": 1.0,
        "CPU scalar": torch.tensor(1.0),
        "replaced": torch.ones((), device=device),
        "filled": torch.ones((), device=device),
    }
    kept = dict(factors)  # On CUDA, freed memory could be given to another tensor.
    one = torch.ones((), device=device)
    graph, y = capture(lambda: torch.stack([one * factor for factor in factors.values()]))
    factors["float"] = 2.0
    factors["replaced"] = torch.full((), 2.0, device=device)
    kept["CPU scalar"].fill_(2)
    kept["filled"].fill_(2)
    graph.replay()
    assert y.tolist() == [1, 1, 1, 2]


def test_a_replay_copies_from_and_to_pinned_memory(device):
    source = torch.ones(2).pin_memory()
    target = torch.zeros(2, pin_memory=True)
    assert source.is_pinned() and target[1:].is_pinned() and not source.clone().is_pinned()
    graph, _ = capture(
        lambda: target.copy_(2 * source.to(device, non_blocking=True), non_blocking=True)
    )
    source.fill_(4)
    graph.replay()
    torch.cuda.synchronize(device)
    assert target.tolist() == [8, 8]


def test_replays_draw_the_random_numbers_of_eager_calls(device):
    x = torch.ones(5, device=device)

    def draw():
        return torch.randn_like(x) + nn.functional.dropout(x) + torch.empty_like(x).exponential_()

    start = torch.cuda.get_rng_state(device)
    eager = [draw().tolist() for _ in range(3)]
    torch.cuda.set_rng_state(start, device)
    graph, y = capture(draw)  # Its warm-up makes the first draw.
    for expected in eager[1:]:
        graph.replay()
        assert y.tolist() == expected


def test_replayed_updates_give_the_weights_of_eager_ones(device):
    layers = nn.Conv1d(2, 3, 2), nn.Flatten(), nn.LayerNorm(9), nn.Tanh(), nn.Linear(9, 1)
    start = nn.Sequential(*layers)
    batches = torch.randn(5, 6, 2, 4).to(device)
    batches[2].fill_(torch.nan)

    def train(replay):
        network = copy.deepcopy(start).to(device)
        weights = list(network.parameters())
        moments = [[torch.zeros_like(w) for w in weights] for _ in range(2)]
        steps = [torch.zeros((), device=device) for _ in weights]
        lr = torch.full((), 0.1, device=device)
        x = batches[0].clone()

        def update():
            network.zero_grad()
            network(x).square().mean().backward(inputs=weights)
            gradients = [w.grad for w in weights]
            norm = nn.utils.get_total_norm(gradients)
            tensors = {"grad_scale": norm.clamp(min=1), "found_inf": 1 - norm.isfinite().float()}
            numbers = {"beta1": 0.9, "beta2": 0.99, "eps": 1e-5, "weight_decay": 0.0}
            flags = {"fused": True, "amsgrad": False, "maximize": False}
            with torch.no_grad():
                adam(weights, gradients, *moments, [], steps, lr=lr, **tensors, **numbers, **flags)

        step = update
        if replay:
            step = capture(update)[0].replay
        else:
            update()
        for batch in batches[1:]:
            x.copy_(batch)
            lr.mul_(0.5)
            step()
        assert steps[0].item() == 4  # The batch of NaN was skipped.
        return nn.utils.parameters_to_vector(weights).tolist()

    with torch.backends.cudnn.flags(enabled=False):  # Its convolutions need not repeat exactly.
        assert train(replay=True) == train(replay=False)


@pytest.mark.parametrize("fused", [True, False])
def test_torchs_adam_is_captured_only_if_it_is_capturable(device, fused):
    def captured_step(capturable):
        weight = nn.Parameter(torch.ones(3, device=device))
        weight.grad = torch.ones_like(weight)
        optimiser = torch.optim.Adam([weight], lr=0.25, fused=fused, capturable=capturable)
        graph, _ = capture(optimiser.step)
        graph.replay()
        return weight.tolist()

    assert captured_step(capturable=True) == pytest.approx([0.5] * 3, abs=1e-4)
    with pytest.raises(RuntimeError) as caught:
        captured_step(capturable=False)
    assert first_line(caught.value) == H100["facts"]["fused Adam, capturable=False"]


def test_a_failed_capture_changes_no_tensor_even_if_its_error_is_caught(device):
    x = torch.zeros((), device=device)
    before = torch.cuda.current_stream()

    def function():
        x.add_(1)
        with contextlib.suppress(RuntimeError):
            x.item()

    with pytest.raises(RuntimeError, match="previous error during capture"):
        capture(function)
    repair(before)
    assert x.item() == 1  # Only the warm-up ran.


def test_a_live_autograd_graph_from_the_default_stream_fails_a_capture(stand_in):
    weight = torch.ones(2, device=stand_in, requires_grad=True)
    before = torch.cuda.current_stream()
    loss = weight.sum()
    loss.backward()
    with pytest.raises(RuntimeError) as caught:
        capture(lambda: weight.sum().backward())
    assert "still alive" in str(caught.value.__context__)
    repair(before)
    del loss, caught
    capture(lambda: weight.sum().backward())


def test_a_graph_takes_a_pool_and_an_error_mode_and_cannot_be_pickled(device):
    x = torch.ones(2, device=device)
    graph = torch.cuda.CUDAGraph()
    with pytest.raises(RuntimeError, match="capture"):
        graph.replay()
    options = {"pool": torch.cuda.graph_pool_handle(), "capture_error_mode": "thread_local"}
    with torch.cuda.device(device):
        with torch.cuda.graph(graph, stream=torch.cuda.Stream(device), **options):
            assert torch.cuda.is_current_stream_capturing()
            y = x + 1
        graph.replay()
    assert y.tolist() == [2, 2]
    with pytest.raises(TypeError, match="pickle"):
        pickle.dumps(graph)


def test_addresses_are_distinct_and_stay_until_a_tensor_is_replaced(device):
    layer = nn.Linear(2, 2).to(device)
    address = layer.weight.data_ptr()
    assert len({0, address, layer.bias.data_ptr()}) == 3
    assert layer.weight[1].data_ptr() == address + 8
    assert layer.weight[1].untyped_storage().data_ptr() == address
    layer.load_state_dict(nn.Linear(2, 2).state_dict())
    assert layer.weight.data_ptr() == address
    layer.weight.data = layer.weight.data + 1
    assert layer.weight.data_ptr() != address


def assign(x, index):
    x[index] = 0.0


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: assign(x, x > 0), False),
        (lambda x: assign(x, 0), False),
        (lambda x: assign(x, (0, 0)), True),
        (lambda x: assign(x, x.argmax(1)), True),
        (lambda x: x.masked_fill(x > 0, x.sum()), True),
        (lambda x: x.tolist(), True),
        (lambda x: x.to("cpu", non_blocking=True), False),
        (lambda x: x.double(), False),
        (lambda x: torch.equal(x, x + 1), True),
    ],
)
def test_assignments_and_reads_wait_only_if_they_copy_or_need_a_value(device, function, expected):
    assert waits(function, torch.randn(4, 4, device=device)) is expected


def test_each_counter_lists_the_waits_of_its_own_block(stand_in):
    x = torch.ones(3, device=stand_in)
    with count_waits() as outer:
        x.cpu().sum().item()
        with count_waits() as inner:
            torch.cuda.synchronize()
        x.nonzero()
    x.cpu()
    assert (outer, inner) == (["_to_copy", "synchronize", "nonzero"], ["synchronize"])


def test_counting_waits_needs_the_guard():
    with pytest.raises(RuntimeError, match="inside device_guard"), count_waits():
        pass


def test_other_threads_and_later_code_get_the_real_cuda_functions(monkeypatch):
    calls = []
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: calls.append("real"))
    before = dict(vars(torch.cuda))
    with device_guard():
        kept = torch.cuda.synchronize
        kept()
        thread = threading.Thread(target=kept)
        thread.start()
        thread.join()
    kept()
    assert calls == ["real", "real"]
    assert vars(torch.cuda) == before
