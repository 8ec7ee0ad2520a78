"""Learns the intent of a sentence, without torch: an LSTM reads it forwards and a GRU backwards.

TRAIN and TEST are UTF-8 tables whose first row names the columns "text" and "intent". The last line
of output starts with the test accuracy in percent. With --load, it labels sentences instead.
"""

from __future__ import annotations

import argparse
import csv
import json
import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from tqdm import tqdm

from rnngpu import cells, models
from rnngpu.files import writable_path

EMBEDDING, HIDDEN, DROPOUT = 64, 64, 0.3
BATCH, EPOCHS = 64, 6
LEARNING_RATE, CLIP = 3e-3, 5.0
UNKNOWN = 0  # the token of any word outside the vocabulary

Rows = list[tuple[str, str]]  # a sentence and its intent


def folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def words_of(sentence: str) -> list[str]:
    return re.findall(r"\w+", folded(sentence))


class Classifier:
    def __init__(self, words: list[str], intents: list[str], rng: np.random.Generator) -> None:
        self.words, self.intents = words, intents
        self.token_of = {word: token for token, word in enumerate(words, UNKNOWN + 1)}
        self.model = models.Stack(
            embedding=models.Embedding(len(words) + 1, EMBEDDING, rng=rng),
            dropout=models.Dropout(DROPOUT),
            rnn=models.Bidirectional(
                models.Recurrent(cells.lstm, EMBEDDING, HIDDEN, final=True, rng=rng),
                models.Recurrent(cells.gru, EMBEDDING, HIDDEN, final=True, reverse=True, rng=rng),
            ),
            head=models.Output(2 * HIDDEN, len(intents), rng=rng),
        )

    def batch(self, sentences: Iterable[str]) -> tuple[np.ndarray, list[int]]:
        """`[steps, batch]` tokens, and each sentence's length."""
        ragged = [[self.token_of.get(word, UNKNOWN) for word in words_of(s)] for s in sentences]
        lengths = [len(own) for own in ragged]
        return np.array([own + [0] * (max(lengths) - len(own)) for own in ragged], int).T, lengths

    def label(self, sentences: Sequence[str]) -> list[str]:
        best = []
        for start in range(0, len(sentences), BATCH):
            tokens, lengths = self.batch(sentences[start : start + BATCH])
            best += self.model(tokens, lengths=lengths)[0].argmax(-1).tolist()
        return [self.intents[index] for index in best]

    def save(self, path: Path) -> None:
        metadata = {"words": json.dumps(self.words), "intents": json.dumps(self.intents)}
        models.save(path, self.model, metadata=metadata)

    @staticmethod
    def load(path: Path) -> Classifier:
        metadata = models.read_metadata(path)
        if not metadata.keys() >= {"words", "intents"}:
            raise ValueError(f"{path} holds no vocabulary, so it was not made by --save")
        words, intents = json.loads(metadata["words"]), json.loads(metadata["intents"])
        classifier = Classifier(words, intents, np.random.default_rng())
        models.load(path, classifier.model)
        return classifier


def read_rows(path: Path) -> Rows:
    """Raises `ValueError` with a message for the user."""
    # In a TSV a quote is an ordinary character, which must not swallow the rows after it.
    quoting = csv.QUOTE_MINIMAL if path.suffix.lower() == ".csv" else csv.QUOTE_NONE
    try:
        table = pd.read_csv(
            path,
            sep=None,
            engine="python",
            encoding="utf-8-sig",
            quoting=quoting,
            header=None,
            dtype=str,
            keep_default_na=False,
        )
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8; save it as UTF-8") from error
    except (ValueError, csv.Error) as error:
        raise ValueError(
            f'{path} is not a table with the columns "text" and "intent" in its first row: {error}'
        ) from error
    header, *body = (
        [unicodedata.normalize("NFC", cell).strip().strip('"').strip() for cell in row]
        for row in table.fillna("").to_numpy()
    )
    names = [name.casefold() for name in header]
    if names.count("text") != 1 or names.count("intent") != 1:
        raise ValueError(f'{path} must name "text" and "intent" once each in its first row')
    # A row that repeats the header is left by joining two files.
    body = [row for row in body if any(row) and row != header]
    rows = [(row[names.index("text")], row[names.index("intent")]) for row in body]
    spellings: dict[str, str] = {}
    for text, intent in rows:
        if not intent or not words_of(text):
            lacking = "words" if intent else "intent"
            raise ValueError(
                f"{path} has a row with no {lacking}: text {text!r}, intent {intent!r}"
            )
        first = spellings.setdefault(folded(intent).rstrip("."), intent)
        if first != intent:
            raise ValueError(f"{path} has the intents {first!r} and {intent!r}; keep one spelling")
    if not rows:
        raise ValueError(f"{path} has no rows below its header")
    return rows


def train(rows: Rows, epochs: int, rng: np.random.Generator) -> Classifier:
    counts = Counter(word for text, _ in rows for word in words_of(text))
    # Words that occur once stay unknown, which teaches the model what to do with a new word.
    words = sorted(word for word, count in counts.items() if count > 1)
    classifier = Classifier(words, sorted({intent for _, intent in rows}), rng)
    model, classes = classifier.model, np.array([classifier.intents.index(i) for _, i in rows])
    optimiser = models.Adam(model, LEARNING_RATE, clip_norm=CLIP)
    for epoch in range(1, epochs + 1):
        order, total = rng.permutation(len(rows)), 0.0
        starts = range(0, len(rows), BATCH)
        for start in tqdm(starts, f"epoch {epoch}", unit="batch", mininterval=1, leave=False):
            chosen = order[start : start + BATCH]
            tokens, lengths = classifier.batch(rows[index][0] for index in chosen)
            loss, gradients, _ = models.backpropagate(
                model, models.cross_entropy, tokens, classes[chosen], lengths=lengths, rng=rng
            )
            optimiser.step(gradients)
            total += loss * len(chosen)
        print(f"epoch {epoch}: training loss {total / len(rows):.4f}")
    return classifier


def train_and_test(options: argparse.Namespace) -> None:
    training, test = read_rows(options.train), read_rows(options.test)
    intents = {intent for _, intent in training}
    if unseen := sorted({intent for _, intent in test} - intents):
        raise ValueError(f"{options.test} has intents that {options.train} lacks: {unseen}")
    if options.save and options.save.exists():
        try:
            models.read_metadata(options.save)["intents"]
        except (ValueError, KeyError) as error:
            raise ValueError(f"--save would overwrite {options.save}, which is no model") from error
    print(
        f"{len(training):,} training and {len(test):,} test sentences; intents: {sorted(intents)}"
    )
    classifier = train(training, options.epochs, np.random.default_rng(options.seed))
    if options.save:
        classifier.save(options.save)
    print_labels(classifier, options.sentence)
    labels = classifier.label([text for text, _ in test])
    right = sum(label == intent for label, (_, intent) in zip(labels, test, strict=True))
    print(f"test accuracy {100 * right / len(test):.1f} % ({right} of {len(test)})")


def print_labels(classifier: Classifier, sentences: Iterable[str]) -> None:
    for sentence in sentences:
        known = any(word in classifier.token_of for word in words_of(sentence))
        label = classifier.label([sentence])[0] if known else "(no known word)"
        print(f"{label}\t{sentence.strip()}", flush=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", nargs="?", type=Path, metavar="TRAIN")
    parser.add_argument("test", nargs="?", type=Path, metavar="TEST")
    parser.add_argument("--epochs", type=int, default=EPOCHS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save", type=writable_path, metavar="MODEL", help="keep the model")
    parser.add_argument("--load", type=Path, metavar="MODEL", help="use a model that was kept")
    parser.add_argument(
        "--sentence",
        action="append",
        default=[],
        help="a sentence to label; without one, --load labels each line that you type",
    )
    options = parser.parse_args(argv)
    if (options.train or options.save) if options.load else not options.test:
        parser.error("give either TRAIN and TEST, or --load without --save")
    for name, least in (("epochs", 1), ("seed", 0)):
        if (value := getattr(options, name)) < least:
            parser.error(f"--{name} is {value}, but must be at least {least}")
    try:
        if not options.load:
            return train_and_test(options)
        classifier = Classifier.load(options.load)
        if not options.sentence and sys.stdin.isatty():
            print("Type a sentence on each line; Ctrl-D ends.", file=sys.stderr)
        print_labels(classifier, options.sentence or sys.stdin)
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
