"""The failure that ends a run with a message and no traceback."""


class BenchError(Exception):
    """A system failed or answered wrongly, or the machine cannot run the workload."""
