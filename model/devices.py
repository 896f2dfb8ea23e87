"""The one place where code asks whether to take a CPU's branch or a GPU's.

Both give the same result. A GPU's has few, large operations and never makes the host wait, and is
made of ordinary operators. So the tests can replace this function, and run it on a CPU.
"""

from torch import Tensor


def is_cpu(tensor: Tensor) -> bool:
    return tensor.is_cpu
