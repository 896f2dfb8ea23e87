"""Makes CPU ranks do as GPUs would: the CUDA planner's plans, and the code's GPU branches.

Triton's kernels run in its interpreter. What this cannot show is CUDA itself: NCCL, streams, real
graphs, and FBGEMM's CUDA kernels.
"""

import contextlib
import os
import re
import traceback
from collections.abc import Callable, Iterator

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

# Each needs a value on the host, or copies one from there.
WAITING_METHODS = {"item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "tensor"}
WAITING_OPERATORS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "bincount"}
WAITING_OPERATORS |= {"_unique2", "unique_consecutive", "lift_fresh"}
ON_THE_HOST = re.compile(r"self\.(iter_cpu|feature_dims)")  # tensors that FBGEMM keeps there


def become_gpus(per_node: int | None = None) -> None:
    """Call it before Triton is imported. `per_node` divides this machine's ranks into nodes."""
    os.environ["TRITON_INTERPRET"] = "1"
    if per_node:
        os.environ["LOCAL_WORLD_SIZE"] = str(per_node)
        os.environ["LOCAL_RANK"] = str(int(os.environ["RANK"]) % per_node)
    from torchrec.distributed import sharding_plan
    from torchrec.distributed.planner import Topology, planners

    from xdeepfm.model import devices
    from xdeepfm.pipelines.training.distributed import sharding
    from xdeepfm.pipelines.training.optim import triton_lazy

    triton_lazy.TILE_VALUES = 2**17  # the interpreter takes long over each tile
    devices.is_cpu = lambda tensor: False
    sharding.topology_of = lambda ranks: Topology(
        world_size=ranks.size,
        local_world_size=int(os.environ["LOCAL_WORLD_SIZE"]),
        compute_device="cuda",
        hbm_cap=80 * 10**9,
    )
    planners.placement = sharding_plan.placement = lambda _, rank, *__: f"rank:{rank}/cpu"
    torch.cuda.make_graphed_callables = graphed


def graphed(module: torch.nn.Module, examples: tuple, **_: object) -> Callable:
    """As a graph does, it takes trial steps, accepts one shape, and returns one tensor for ever."""
    kept = [module(*examples).detach() for _ in range(3)][-1]
    parameters = tuple(module.parameters())

    class Replay(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *given):
            inputs = [
                x.detach().requires_grad_(e.requires_grad)
                for x, e in zip(given, examples, strict=False)
            ]
            assert [x.shape for x in inputs] == [x.shape for x in examples]
            with torch.enable_grad():
                ctx.inputs, ctx.outputs = [*inputs, *parameters], module(*inputs)
            return kept.copy_(ctx.outputs).detach()

        @staticmethod
        def backward(ctx, grad):
            wanted = [each for each in ctx.inputs if each.requires_grad]
            grads = iter(torch.autograd.grad(ctx.outputs, wanted, grad, allow_unused=True))
            return tuple(next(grads) if each.requires_grad else None for each in ctx.inputs)

    return lambda *inputs: Replay.apply(*inputs, *parameters)


def _stays_on_the_host(tensor: torch.Tensor) -> bool:
    """Whether C++ code in the backward pass reads it, and would read no GPU's memory."""
    if node := torch._C._current_autograd_node():
        return "SplitLookupFunction_Dense_Op" in node.name()  # FBGEMM's kernel for the CPU
    # DistributedDataParallel ends the pass by reading its map of used weights, kept on the host.
    return torch._C._current_graph_task_id() != -1 and tensor.dtype == torch.int32


@contextlib.contextmanager
def noting_waits(note: Callable[[str], None]) -> Iterator[None]:
    """Calls `note` at each operation of this thread that would make the host wait for a GPU."""

    def noted(what: str) -> None:
        frames = traceback.extract_stack()
        if not any("/triton/" in f.filename or ON_THE_HOST.search(f.line or "") for f in frames):
            note(what)

    class Methods(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if getattr(func, "__name__", "") in WAITING_METHODS:
                noted(func.__name__)
            return func(*args, **(kwargs or {}))

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            name, kwargs = func.overloadpacket.__name__, kwargs or {}
            is_masked = (
                name.startswith("index")
                and isinstance(args[1], list)
                and any(index is not None and index.dtype == torch.bool for index in args[1])
            )
            is_unsized = name == "repeat_interleave" and "output_size" not in kwargs
            waits = name in WAITING_OPERATORS or is_masked or is_unsized
            if waits and not _stays_on_the_host(args[0]):
                noted(name)
            return func(*args, **kwargs)

    with Methods(), Operators():
        yield
