"""Every fault. Choose a new one by reading the product, and only then look for its test."""

from tests.faults import in_cuda, in_host_code, in_tracer, in_triton

FAULTS = (*in_tracer.FAULTS, *in_host_code.FAULTS, *in_cuda.FAULTS, *in_triton.FAULTS)
