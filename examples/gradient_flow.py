"""Draws how gradients vanish and explode in four cells, and trains each on the adding problem.

Each step holds a number from 0 to 1 and a mark. Two steps are marked, and the answer is the sum of
their numbers. Always answering 1 has a squared error of 1/6.
"""

from __future__ import annotations

import argparse
import io
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

from rnngpu import cells, models
from rnngpu.files import replace_file, writable_path

HIDDEN, BATCH, HELD_OUT = 32, 64, 512
STEPS, UPDATES = 60, 2500
LEARNING_RATE, CLIP = 3e-3, 1.0
BLOW_UP = 5  # times the usual recurrent weights

# Each cell, and how it usually starts on a long task.
SETTINGS = {
    "tanh RNN": (cells.rnn, {}),
    "ReLU RNN, identity": (cells.rnn.variant(nonlinearity="relu"), {"init": "identity"}),
    "GRU, forget bias 2": (cells.gru, {"forget_bias": 2}),
    "LSTM, forget bias 2": (cells.lstm, {"forget_bias": 2}),
}


def adding_problem(steps: int, batch: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """`[steps, batch, 2]` inputs with a mark in each half, and the `[batch, 1]` sums."""
    numbers, marks = rng.random((steps, batch)), np.zeros((steps, batch))
    for start, stop in ((0, steps // 2), (steps // 2, steps)):
        marks[rng.integers(start, stop, batch), np.arange(batch)] = 1
    return np.stack([numbers, marks], -1), (numbers * marks).sum(0)[:, None]


def build(name: str, rng: np.random.Generator) -> models.Layer:
    cell, options = SETTINGS[name]
    return models.Stack(
        rnn=models.Recurrent(cell, 2, HIDDEN, final=True, rng=rng, **options),
        head=models.Output(HIDDEN, 1, rng=rng),
    )


def train(
    name: str,
    model: models.Layer,
    held_out: tuple[np.ndarray, ...],
    updates: int,
    rng: np.random.Generator,
) -> dict[int, float]:
    """The held-out error after some of the updates, the last among them."""
    (x, sums), errors = held_out, {}
    optimiser = models.Adam(model, LEARNING_RATE, clip_norm=CLIP)
    for update in tqdm(range(1, updates + 1), name, unit="update", mininterval=1, leave=False):
        batch = adding_problem(len(x), BATCH, rng)
        optimiser.step(models.backpropagate(model, models.squared_error, *batch)[1])
        if update % max(updates // 25, 1) == 0 or update == updates:
            errors[update] = models.squared_error(model(x)[0], sums)[0]
    return errors


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=writable_path, help="a .png, .svg or .pdf file to write")
    parser.add_argument("--steps", type=int, default=STEPS, help="the length of a sequence")
    parser.add_argument("--updates", type=int, default=UPDATES)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)
    picture: Path = options.picture
    if picture.suffix.lower() not in (".png", ".svg", ".pdf"):
        parser.error(f"{picture} must end in .png, .svg or .pdf")
    if options.steps < 2 or options.updates < 1 or options.seed < 0:
        parser.error("--steps must be at least 2, --updates at least 1, and --seed at least 0")

    rng = np.random.default_rng(options.seed)
    held_out = adding_problem(options.steps, HELD_OUT, rng)
    figure = Figure((9, 4.2), dpi=90, layout="constrained")
    flow, learning = figure.subplots(1, 2)
    for name in SETTINGS:
        model = build(name, rng)
        norms = models.gradient_flow(model, held_out[0], plot=flow, label=name)
        errors = train(name, model, held_out, options.updates, rng)
        learning.semilogy(errors.keys(), errors.values())
        print(
            f"{name:20} gradient at the first step {norms[0]:7.1e}, "
            f"squared error after training {errors[options.updates]:.4f}"
        )
    model = build("tanh RNN", rng)
    model.params["rnn.weight_hh_l0"][...] *= BLOW_UP
    models.gradient_flow(model, held_out[0], plot=flow, label=f"tanh RNN, weights × {BLOW_UP}")

    flow.set_title("Before training")
    learning.axhline(1 / 6, color="grey", linestyle=":", label="always answering 1")
    learning.set(title="The adding problem", xlabel="updates", ylabel="held-out squared error")
    flow.get_legend().remove()  # one legend serves both panels
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    content = io.BytesIO()
    figure.savefig(content, format=picture.suffix[1:])
    replace_file(picture, content.getvalue())


if __name__ == "__main__":
    main()
