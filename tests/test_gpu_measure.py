"""The measurements behind the lessons about GPUs."""

import pytest
import torch

from benchmarks import gpu_measure
from rlfleet.testing import count_waits, device_guard
from rlfleet_lessons import gpu


def test_the_benchmarks_agent_never_waits_and_trains_alike_as_a_graph():
    def weights(captured):
        torch.manual_seed(0)
        with device_guard() as device:
            agent = gpu_measure.CartPolePPO(4, device)
            with count_waits() as waits:
                agent.iteration()
            assert waits == []
            iteration = gpu.capture(agent.iteration, warm_ups=0) if captured else agent.iteration
            iteration()
            return [weight.tolist() for weight in agent.network.parameters()]

    assert weights(captured=True) == weights(captured=False)


def test_the_benchmark_refuses_to_store_a_cpu_as_a_gpu(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("sys.argv", ["gpu_measure", str(tmp_path / "out.json")])
    with pytest.raises(SystemExit):
        gpu_measure.main()
    assert "finds no CUDA device" in capsys.readouterr().err
    assert not (tmp_path / "out.json").exists()
