"""rlfleet's algorithms, for a fixed time or number of steps."""

import dataclasses
import math
import statistics
import time
from collections import Counter

import torch

import rlfleet
from benchmarks import envs
from benchmarks.contenders.tally import Tally, emit, read_job

REPORT_EVERY_S = 0.02


def main() -> None:
    job = read_job()
    env = job["env"] if job["env"] in envs.IDS else envs.BY_NAME[job["env"]]
    algorithm = getattr(rlfleet, job.get("algorithm", "IMPALA"))
    with algorithm(env, seed=job["seed"], **job.get("options", {})) as algo:
        if job.get("compile"):
            algo.loss = torch.compile(algo.loss, dynamic=True, fullgraph=True)
        settings = dataclasses.asdict(algo.config)
        del settings["seed"]
        emit(settings=settings, parameters=sum(p.numel() for p in algo.network.parameters()))
        emit(package=rlfleet.__path__[0])
        tally, over = Tally(job), not job["seconds"]
        while not over and not algo.training_iteration()["trained_steps"]:
            pass  # SAC fills its replay buffer before it trains
        timers: Counter[str] = Counter()
        captured = []
        # Workers start one after another, so a window that opened now would miss some of them.
        reported = time.monotonic() + job.get("warm_up_s", 0)
        while not over:
            result = algo.training_iteration()
            if tally.started is not None:
                timers.update(result["timers"])
                if "captured" in result["diagnostics"]:
                    captured.append(result["diagnostics"]["captured"])
            over = result["env_steps"] >= job.get("max_steps", math.inf)
            if over or time.monotonic() - reported >= REPORT_EVERY_S:
                reported = time.monotonic()
                over |= tally.report(result["env_steps"], result["trained_steps"])
        emit(timers={name: round(seconds, 3) for name, seconds in timers.items()})
        emit(captured=statistics.fmean(captured) if captured else None)


if __name__ == "__main__":
    main()
