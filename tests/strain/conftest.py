from tests.cuda.test_cupy_driver import gpu

__all__ = ["gpu"]
