"""Applies lazy L2 and averaging on a GPU, in two kernels.

Dropping a row's repeats would make the host wait for their count. So all of them try to mark the
row with the step, and the one that finds it unmarked does the work. Any one gives the same result.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from xdeepfm.pipelines.training.optim.lazy import LazyUpdates, Visit

TILE_VALUES = 2048


@triton.jit(do_not_specialize=["count", "step", "averaged_to"])
def visit_kernel(
    looked_up, missed, last_step, weight, average, count, step, averaged_to, power,
    width: tl.constexpr, AVERAGES: tl.constexpr, R: tl.constexpr, C: tl.constexpr,
):  # fmt: skip
    at = tl.program_id(0).to(tl.int64) * R + tl.arange(0, R)
    rows, now = tl.load(looked_up + at, at < count, 0), tl.full((R,), 1, tl.int32) + step
    before = tl.atomic_xchg(last_step + rows, now, at < count, sem="relaxed")
    is_first = (at < count) & (before != now)
    tl.store(missed + at, tl.where(is_first, now - before, 0), at < count)
    if AVERAGES:
        share = tl.maximum(before - 1, averaged_to).to(tl.float32) / step
        kept = tl.where(share > 0, tl.exp2(power * tl.log2(tl.maximum(share, 1e-30))), 0.0)
        columns = tl.arange(0, C)[None, :]
        places, mask = rows[:, None] * width + columns, is_first[:, None] & (columns < width)
        current, earlier = tl.load(weight + places, mask), tl.load(average + places, mask)
        tl.store(average + places, current + kept[:, None] * (earlier - current), mask)


@triton.jit(do_not_specialize=["count"])
def shrink_kernel(
    looked_up, missed, shards, l2, weight, squares, count, lr, eps,
    width: tl.constexpr, SQUARES: tl.constexpr, R: tl.constexpr, C: tl.constexpr,
):  # fmt: skip
    at = tl.program_id(0).to(tl.int64) * R + tl.arange(0, R)
    rows, steps = tl.load(looked_up + at, at < count, 0), tl.load(missed + at, at < count, 0)
    pull = (tl.load(l2 + tl.load(shards + at, at < count, 0)) * steps * lr)[:, None]
    columns = tl.arange(0, C)[None, :]
    places, mask = rows[:, None] * width + columns, (steps > 0)[:, None] & (columns < width)
    if SQUARES == 1:
        pull = pull / (tl.sqrt(tl.load(squares + rows, steps > 0, 1.0)) + eps)[:, None]
    elif SQUARES > 1:
        pull = pull / (tl.sqrt(tl.load(squares + places, mask, 1.0)) + eps)
    tl.store(weight + places, tl.load(weight + places, mask) / (1 + pull), mask)


def constants(width: int) -> dict[str, int]:
    columns = triton.next_power_of_2(width)
    return {"width": width, "R": max(1, TILE_VALUES // columns), "C": columns}


class TritonLazyUpdates(LazyUpdates):
    def visit(self, looked_up: Tensor, step: int, averaged_to: int) -> Visit:
        weight, count = self.state["weight"], len(looked_up)
        missed, sizes = looked_up.new_empty(count, 1, dtype=torch.int32), constants(weight.shape[1])
        if count:
            visit_kernel[(triton.cdiv(count, sizes["R"]),)](
                looked_up, missed, self.state["last_step"], weight,
                self.state.get("average", weight), count, step, averaged_to, self.power,
                AVERAGES="average" in self.state and step > 0, **sizes,
            )  # fmt: skip
        return Visit(looked_up, missed)

    def shrink(self, visit: Visit, lr: float) -> None:
        weight, squares = self.state["weight"], self.state.get("squares")
        count, sizes = len(visit.rows), constants(weight.shape[1])
        if count:
            shrink_kernel[(triton.cdiv(count, sizes["R"]),)](
                visit.rows, visit.missed, self.shards_of(visit.rows), self.l2, weight,
                weight if squares is None else squares, count, lr, self.eps,
                SQUARES=0 if squares is None else squares.shape[1], **sizes,
            )  # fmt: skip
