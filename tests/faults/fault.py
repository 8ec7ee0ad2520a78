"""One wrong edit to the product, and the test that must notice it."""

from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]


class Fault(NamedTuple):
    name: str
    file: str  # from the root
    old: str  # occurs once in the file
    new: str
    test: str  # "file::function" under tests/, then maybe a space and an expression for pytest's -k

    def planted_in(self, text):
        if text.count(self.old) != 1:
            raise ValueError(f"{self.file} has {self.old!r} {text.count(self.old)} times, not once")
        return text.replace(self.old, self.new)

    @property
    def pytest_arguments(self):
        function, _, words = self.test.partition(" ")
        return [f"tests/{function}", "-k", words]
