"""A training step of each variant and gallery cell, on each backend that is present."""

import torch

from rnngpu.backends.base import BackendUnavailable
from rnngpu.bench import cell_calls
from rnngpu.bench.cell_workloads import CELL_WORKLOADS
from rnngpu.bench.target import Target
from rnngpu.bench.workloads import for_cpu

TARGETS = {"numpy": Target.CPU}
if torch.version.cuda or torch.version.hip:  # asv starts a process even for a row that it skips
    TARGETS |= {"cuda": Target.GPU, "triton": Target.TRITON}


class Cells:
    params = (list(CELL_WORKLOADS), list(TARGETS))
    param_names = ("workload", "backend")
    timeout = 300

    def setup(self, name, backend):
        self.workload, self.target = CELL_WORKLOADS[name], TARGETS[backend]
        if self.target is Target.CPU:
            self.workload = for_cpu(self.workload)
        elif not torch.cuda.is_available():
            raise NotImplementedError("there is no GPU")
        try:
            _ = self.target.backend
        except BackendUnavailable as error:
            raise NotImplementedError(str(error)) from error

    def track_tokens_per_second(self, name, backend):
        return self.workload.tokens / cell_calls.ours(self.workload, self.target)["ours_ms"] * 1e3

    track_tokens_per_second.unit = "tokens/s"
