"""Threads that share a layer on the CPU. `test_situations.py` has them on the CUDA backend."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

import rnngpu

THREADS = 4


def test_threads_that_trace_and_train_one_layer_together_get_a_lone_threads_bits():
    torch.manual_seed(0)
    layer = rnngpu.nn.LSTM(3, 11, 2, proj_size=7, bidirectional=True, layer_norm=True)
    inputs, start = torch.randn(THREADS, 30, 5, 3), threading.Barrier(THREADS)

    def train(x):
        y = layer(x, lengths=[30, 1, 17, 30, 9])[0]
        return y, *torch.autograd.grad(y.square().sum(), list(layer.parameters()))

    def train_together(x):
        start.wait()
        return [train(x) for _ in range(3)]

    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(THREADS) as pool:
            together = list(pool.map(train_together, inputs))
    finally:
        sys.setswitchinterval(usual)
    for x, rounds in zip(inputs, together, strict=True):
        alone = train(x)
        assert all(all(map(torch.equal, results, alone)) for results in rounds)
