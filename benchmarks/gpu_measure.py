"""Measure what the lessons about GPUs show: copies, launches, batches and a batched simulator.

    python -m benchmarks.gpu_measure rlfleet_lessons/h100.json

It needs a CUDA device. Times are medians, in microseconds. The result is stored in
``rlfleet_lessons``, so that a downloaded notebook has it too.
"""

import argparse
import json
import time
from pathlib import Path

import torch
from torch import Tensor

from rlfleet_lessons import gpu

LENGTH = 32  # The steps that each environment takes in one iteration.
EPOCHS = 5
MINIBATCHES = 4
WARM_UPS = 3


class CartPolePPO:
    """PPO with ``count`` copies of CartPole on the device, as in environments_on_the_gpu."""

    def __init__(self, count: int, device: gpu.Device) -> None:
        self.network = gpu.mlp().to(device)
        self.update = gpu.ppo_update(self.network, lr=3e-3)
        self.state = (torch.rand(count, 4, device=device) - 0.5) / 10
        self.ages = torch.zeros(count, device=device)
        self.scores = torch.zeros(count, device=device)  # The length of each one's last episode.

    def step(self, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the states reached, and which episodes terminated and which ended at all."""
        _, speed, angle, spin = self.state.unbind(1)
        push = (20.0 * actions - 10 + 0.05 * spin.square() * angle.sin()) / 1.1
        inertia = 0.5 * (4 / 3 - angle.cos().square() / 11)
        turn = (9.8 * angle.sin() - angle.cos() * push) / inertia
        rates = torch.stack([speed, push - turn * angle.cos() / 22, spin, turn], 1)
        reached = self.state + 0.02 * rates
        terminated = (reached[:, 0].abs() > 2.4) | (reached[:, 2].abs() > 0.2095)
        ended = terminated | (self.ages.add_(1) >= 500)
        self.scores.copy_(torch.where(ended, self.ages, self.scores))
        self.ages.mul_(~ended)
        starts = (torch.rand_like(self.state) - 0.5) / 10
        self.state.copy_(torch.where(ended[:, None], starts, reached))
        return reached, terminated, ended

    @torch.no_grad()
    def collect(self) -> list[Tensor]:
        """Return the arguments of an update, each with one row for every step."""
        steps = []
        for _ in range(LENGTH):
            seen = self.state.clone()
            outputs = self.network(seen)
            log_probs = outputs[:, :-1].log_softmax(1)
            chosen = torch.multinomial(log_probs.exp(), 1)
            acted = seen, chosen[:, 0], log_probs.gather(1, chosen)[:, 0], outputs[:, -1]
            steps.append((*acted, *self.step(chosen[:, 0])))
        columns = [torch.stack(column) for column in zip(*steps, strict=True)]
        seen, actions, log_probs, values, reached, terminated, ended = columns
        advantages = 0.01 + 0.99 * self.network(reached)[..., -1] * ~terminated - values
        for t in reversed(range(LENGTH - 1)):
            advantages[t] += 0.99 * 0.95 * ~ended[t] * advantages[t + 1]
        scaled = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        return [x.flatten(0, 1) for x in (seen, actions, log_probs, scaled, advantages + values)]

    def iteration(self) -> None:
        batch = self.collect()
        for _ in range(EPOCHS):
            order = torch.randperm(len(batch[0]), device=self.state.device)
            for rows in order.chunk(MINIBATCHES):
                self.update(*(column[rows] for column in batch))


def time_iteration(count: int) -> gpu.Row:
    agent = CartPolePPO(count, "cuda")
    return {
        "environments": count,
        "steps": LENGTH * count,
        "eager": gpu.microseconds(agent.iteration, "cuda"),
        "graph": gpu.microseconds(gpu.capture(agent.iteration), "cuda"),
    }


def time_to_solve(seed: int, count: int = 1024) -> gpu.Row:
    """Count seconds and steps, the capture's included, until the last episodes average 450."""
    torch.manual_seed(seed)
    began = time.perf_counter()
    agent = CartPolePPO(count, "cuda")
    replay = gpu.capture(agent.iteration, WARM_UPS)
    iterations = WARM_UPS
    while agent.scores.mean() < 450 and iterations < 300:
        replay()
        iterations += 1
    return {
        "seed": seed,
        "seconds": round(time.perf_counter() - began, 2),
        "steps": LENGTH * count * iterations,
        "score": round(agent.scores.mean().item()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("out", type=Path, help="the JSON file to write")
    out = parser.parse_args().out
    if not torch.cuda.is_available():
        parser.error(
            f"torch {torch.__version__} finds no CUDA device. Run this where there is one."
        )
    torch.set_num_threads(1)
    simulator = {
        "environments": [time_iteration(4**power) for power in range(2, 9)],
        "solving": [time_to_solve(seed) for seed in range(3)],
    }
    out.write_text(json.dumps(gpu.measure() | simulator) + "\n")


if __name__ == "__main__":
    main()
