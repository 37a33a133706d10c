"""The stored run of a real chat model, with the code of the lesson tool_use.

``python -m benchmarks.tool_use`` downloads the model, and saves each seed as it ends.
"""

import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from matplotlib.figure import Figure

from benchmarks import lesson_code, store
from benchmarks.language import MODEL, prepare, provenance, usage
from benchmarks.markup import listed, origin, plain, table
from benchmarks.measure import ROOT, plain_exits

STORED = ROOT / "benchmarks" / "tool_use.json"
# The lesson's constants that differ here.
SETTINGS = {"PROMPTS": 4, "GROUP": 4, "UPDATES": 12, "SPLIT_PROBABILITY": 0}
FINE_TUNING = {"steps": 16, "batch_size": 8, "lr": 2e-4}
STAGES = "downloaded", "fine-tuned", "trained"
FREE_TOKENS = 32  # the length limit of a reply in the model's own words


def load_model(name: str) -> Any:
    """Load a model that computes in bfloat16, and keeps its trained parameters in float32."""
    import torch

    from rlfleet_lessons import language

    class MixedPrecision(language.Model):
        def logits(self, *arguments: Any) -> torch.Tensor:
            with torch.autocast(self.net.device.type, torch.bfloat16):
                return super().logits(*arguments)

    model = language.download(name)
    for parameter in model.net.parameters():
        if not parameter.requires_grad:
            parameter.data = parameter.data.bfloat16()
    # Given a slice of the positions, a frozen output layer would copy its matrix for every row.
    model.net.get_output_embeddings().register_forward_pre_hook(lambda _, x: x[0].contiguous())
    return MixedPrecision(model.net, model.tokenizer, model.lr)


def changed(lesson: SimpleNamespace, tokenizer: Any, turns: list[list[int]]) -> list[int]:
    """Count the turns whose ids change when they are decoded and encoded, and all the turns."""
    return [sum(lesson.encode(tokenizer, tokenizer.decode(t)) != t for t in turns), len(turns)]


def free_replies(lesson: SimpleNamespace, model: Any) -> list[list[int]]:
    """Sample a longer reply to each held-out question."""
    question, _ = lesson.wrappers(model.tokenizer)
    texts = [question.format(lesson.Directory(chain).reset()[0]) for chain in lesson.HELD_OUT]
    batch = lesson.complete(model, *model.encode(texts), limit=FREE_TOKENS)
    tokens = batch["ids"][:, -batch["mask"].shape[1] :]
    return [row[mask].tolist() for row, mask in zip(tokens, batch["mask"], strict=True)]


def evaluate(lesson: SimpleNamespace, model: Any) -> dict[str, Any]:
    """Play each held-out chain once."""
    trajectories = lesson.play(model, [lesson.Directory(chain) for chain in lesson.HELD_OUT])
    turns = [tokens for t in trajectories for tokens, sampled in t.segments if sampled]
    found = {key: round(float(value), 4) for key, value in lesson.summary(trajectories).items()}
    print(found, flush=True)
    text = "".join(model.tokenizer.decode(tokens) for tokens, _ in trajectories[-1].segments)
    found |= {"episodes": len(trajectories), "changed": changed(lesson, model.tokenizer, turns)}
    return found | {"conversation": text}


def train(lesson: SimpleNamespace, start: Any, seed: int) -> dict[str, Any]:
    lesson.seed_all(seed)
    run: dict[str, Any] = {"downloaded": evaluate(lesson, start)}
    run["free_changed"] = changed(lesson, start.tokenizer, free_replies(lesson, start))
    model = lesson.fine_tune(start, seed, **FINE_TUNING)
    run["fine-tuned"] = evaluate(lesson, model)
    model, history = lesson.train(model, seed)
    run["trained"] = evaluate(lesson, model)
    return run | {key: [round(float(r[key]), 3) for r in history] for key in ("accuracy", "calls")}


def report(runs: dict[str, Any], draw: Callable[[Any, str, str], str]) -> str:
    """The stored runs, as reStructuredText."""
    if not runs:
        return "Not run yet: ``python -m benchmarks.tool_use``.\n\n"
    figure = Figure(figsize=(6.4, 3.0), layout="constrained")
    left, right = figure.subplots(1, 2)
    for seed, run in runs.items():
        updates = range(1, len(run["accuracy"]) + 1)
        left.plot(updates, run["accuracy"], label=f"seed {seed} (stored)")
        right.plot(updates, run["calls"])
    left.set(xlabel="update", ylabel="accuracy", ylim=(0, 1.02))
    right.set(xlabel="update", ylabel="tool calls per episode", ylim=(0, 4))
    for ax in left, right:
        ax.locator_params(axis="x", integer=True)
    figure.legend(ncols=3, loc="outside upper center")
    alt = "Stored curves of accuracy and tool calls in the training batches, for each seed."
    rows = [
        [seed, *(f"{run[stage]['accuracy']:.0%}" for stage in STAGES), f"{run['cpu_s'] / 60:.1f}"]
        for seed, run in runs.items()
    ]
    text = draw(figure, "tool_use", alt)
    text += table(["Seed", "As downloaded", "After SFT", "After RL", "CPU minutes"], rows)

    def total(counts: list[list[int]]) -> str:
        return "{} of {}".format(*map(sum, zip(*counts, strict=True)))

    first = next(iter(runs.values()))
    later = [run[stage]["changed"] for run in runs.values() for stage in STAGES[1:]]
    text += plain(
        f"The table gives the accuracy on {first['trained']['episodes']} held-out chains, with one "
        "sampled episode for each. Over all seeds, retokenisation would have changed "
        f"{total([run['free_changed'] for run in runs.values()])} replies of up to {FREE_TOKENS} "
        f"tokens from the downloaded model, and {total(later)} turns in the evaluations after SFT "
        "and RL."
    )
    text += "\n\n" + plain(
        f"{first['model']} ran with {listed(first['settings'], '=')}, after SFT with "
        f"{listed(first['fine_tuning'], '=')}, on {listed(first['versions'])}."
    )
    return text + f" Stored from {origin(first, wall_clock=False)}\n\n"


def main(arguments: list[str]) -> None:
    options = prepare("tool_use", __doc__, STORED, arguments)
    lesson, start = lesson_code.load("language/tool_use", **SETTINGS), load_model(MODEL)
    for seed in options.seeds:
        facts = provenance(options.command, start)
        with usage() as used:
            run = train(lesson, start, seed)
        settings = {"model": MODEL, "settings": SETTINGS, "fine_tuning": FINE_TUNING}
        store.save(options.out, str(seed), settings | facts | used | run)
    print(f"The results are in {options.out}.")


if __name__ == "__main__":
    with plain_exits():
        main(sys.argv[1:])
