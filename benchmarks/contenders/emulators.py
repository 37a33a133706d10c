"""Pong's emulators with random actions and no network, which is a ceiling for every trainer."""

import numpy as np

from benchmarks import envs
from benchmarks.contenders.tally import Tally, read_job

STEPS_PER_REPORT = 16


def main() -> None:
    job = read_job()
    rng = np.random.default_rng(job["seed"])
    size = job["n_envs"] // 2
    # One group runs while we collect the other, so that no core waits for the slowest emulator.
    groups = [envs.vector_pong(size, job["frame_size"], job["env_threads"]) for _ in range(2)]
    choices = groups[0].single_action_space.n
    for index, group in enumerate(groups):
        group.reset(seed=job["seed"] + index * size)
        group.send(rng.integers(choices, size=size))
    tally = Tally(job)
    steps = 0
    while not tally.report(steps, steps):
        for group in groups * STEPS_PER_REPORT:
            group.recv()
            group.send(rng.integers(choices, size=size))
            steps += size
    for group in groups:
        group.recv()


if __name__ == "__main__":
    main()
