"""Saves and loads named tensors with `torch.distributed.checkpoint`.

Tensors are addressed by row and column, not by rank. A checkpoint therefore loads on any number of
ranks under any sharding plan, into larger tables, or piece by piece into one process. Tensors move
in blocks, so saving and loading need little memory.
"""

import contextlib
import io
import math
import os
import pickle
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PosixPath
from typing import Any, cast

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint import metadata, planner
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from xdeepfm.configs.errors import JobError, UserError
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.storage import stores

BLOCK_VALUES = 2**22
# Only Python 3.13 has `pathlib._local`, but a checkpoint must open under any version.
_PATH_CLASSES = {("pathlib", "PosixPath"), ("pathlib._local", "PosixPath")}
_OTHER_ALLOWED_GLOBALS = {
    ("torch", "Size"),
    ("torch.serialization", "_get_layout"),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
}
# torch warns about its own defaults. Saves run in a thread, where `catch_warnings` is not safe.
warnings.filterwarnings("ignore", module=r"torch\.distributed\.checkpoint")
warnings.filterwarnings("ignore", "torch.distributed is disabled, unavailable or uninitialized")
warnings.filterwarnings("ignore", "Detected an existing checkpoint")


@dataclass
class TensorPart:
    """The slice of a tensor that one rank holds."""

    tensor: Tensor
    offsets: tuple[int, ...]
    size: tuple[int, ...]  # the shape of the whole tensor
    copy: bool = False  # true for a replica, which another rank saves

    @classmethod
    def whole(cls, tensor: Tensor, copy: bool = False) -> "TensorPart":
        return cls(tensor, (0,) * tensor.dim(), tuple(tensor.shape), copy)

    def blocks(self) -> Iterator["TensorPart"]:
        if self.tensor.numel() <= BLOCK_VALUES:
            yield self
            return
        rows = max(1, BLOCK_VALUES // math.prod(self.tensor.shape[1:]))
        for start in range(0, len(self.tensor), rows):
            yield TensorPart(
                self.tensor[start : start + rows],
                (self.offsets[0] + start, *self.offsets[1:]),
                self.size,
            )

    @property
    def chunk(self) -> metadata.ChunkStorageMetadata:
        return metadata.ChunkStorageMetadata(torch.Size(self.offsets), self.tensor.shape)


TensorParts = Sequence[tuple[str, TensorPart]]


def saved_bytes(parts: TensorParts) -> int:
    return sum(part.tensor.nbytes for _, part in parts if not part.copy)


def snapshot(parts: TensorParts) -> TensorParts:
    """Copies the parts that this rank saves to host memory, so that training can continue."""
    copies = []
    for name, part in parts:
        for block in () if part.copy else part.blocks():
            values = block.tensor
            held = torch.empty(values.shape, dtype=values.dtype, pin_memory=values.is_cuda)
            copies.append(
                (name, TensorPart(held.copy_(values, non_blocking=True), block.offsets, block.size))
            )
    if any(part.tensor.is_cuda for _, part in parts):
        torch.cuda.synchronize()
    return copies


class _SavePlanner(dcp.DefaultSavePlanner):
    def __init__(self, parts: TensorParts) -> None:
        super().__init__(flatten_state_dict=False)
        blocks = ((name, block) for name, part in parts if not part.copy for block in part.blocks())
        self.blocks = {(name, block.offsets): block for name, block in blocks}

    def create_local_plan(self) -> dcp.SavePlan:
        items = [
            dcp.WriteItem(
                metadata.MetadataIndex(name, offsets),
                planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(
                    block.chunk,
                    metadata.TensorProperties(block.tensor.dtype),
                    torch.Size(block.size),
                ),
            )
            for (name, offsets), block in self.blocks.items()
        ]
        return dcp.SavePlan(items)

    def lookup_object(self, index: metadata.MetadataIndex) -> Tensor:
        tensor = self.blocks[index.fqn, tuple(index.offset or ())].tensor
        if tensor.numel() and not torch.stack(tensor.aminmax()).isfinite().all():
            raise JobError(
                f"{index.fqn} is no longer finite, so it was not saved. Lower the learning rates."
            )
        return tensor


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, parts: TensorParts) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self.parts: dict[str, list[TensorPart]] = {}
        for name, part in parts:
            self.parts.setdefault(name, []).append(part)

    def create_local_plan(self) -> dcp.LoadPlan:
        assert self.metadata is not None
        items = []
        for name, parts in self.parts.items():
            stored = cast(metadata.TensorStorageMetadata, self.metadata.state_dict_metadata[name])
            items += create_read_items_for_chunk_list(name, stored, [part.chunk for part in parts])
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: metadata.MetadataIndex) -> Tensor:
        return self.parts[index.fqn][index.index or 0].tensor


class _Unpickler(pickle.Unpickler):
    """Unpickles a checkpoint's index, and refuses any class but torch's metadata records."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _PATH_CLASSES:
            return PosixPath
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        is_record = module == metadata.__name__ and (
            getattr(vars(metadata).get(name), "__module__", None) == module
        )
        if is_dtype or is_record or (module, name) in _OTHER_ALLOWED_GLOBALS:
            return super().find_class(module, name)
        raise UserError(f"A checkpoint's index names {module}.{name}, which is not allowed there.")


class TensorReader(FsspecReader):
    def __init__(self, url: str) -> None:
        super().__init__(os.curdir)  # given the URL, torch would connect with a client of its own
        cast(Any, self.fs).fs, self.path = stores.locate(url)
        self._index: dcp.Metadata = _Unpickler(
            io.BytesIO(storage.read_bytes(storage.join(url, ".metadata")))
        ).load()
        self.url = url

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self._index

    def __contains__(self, name: str) -> bool:
        return name in self._index.state_dict_metadata

    def names(self) -> list[str]:
        return list(self._index.state_dict_metadata)

    def shape(self, name: str) -> tuple[int, ...]:
        stored = cast(metadata.TensorStorageMetadata, self._index.state_dict_metadata[name])
        return tuple(stored.size)

    def rows(self, name: str) -> int:
        return self.shape(name)[0]

    def load(self, parts: TensorParts) -> None:
        """Fills the parts in place. Rows beyond the stored ones are left unchanged."""
        with stores.accessing(self.url), _unwrapping_rank_errors():
            dcp.load({}, storage_reader=self, planner=_LoadPlanner(parts), no_dist=True)

    def exported(self, name: str) -> str:
        """Returns the name of a parameter's averaged weights if it has any, else of its weights."""
        return f"{name}/average" if f"{name}/average" in self else f"{name}/weight"


class _Writer(dcp.FileSystemWriter):
    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
        """Unwraps a disk error, since torch wraps it and sends only the wrapper between ranks."""
        try:
            return super().write_data(plan, planner)
        except RuntimeError as error:
            raise storage.disk_error(error) or error from None


def write_tensors(folder: str, parts: TensorParts, group: Any) -> None:
    """Writes this rank's files to a local folder. Rank 0 also writes the index."""
    writer = _Writer(folder, sync_files=False, per_thread_copy_ahead=0)
    with _unwrapping_rank_errors():
        dcp.save({}, storage_writer=writer, planner=_SavePlanner(parts), process_group=group)


def files_of_rank(folder: str, rank: int) -> list[str]:
    """Returns the names of the files that `write_tensors` wrote on this rank."""
    names = [name for name in os.listdir(folder) if name.startswith(f"__{rank}_")]
    return [*names, ".metadata"] if rank == 0 else names


@contextlib.contextmanager
def _unwrapping_rank_errors() -> Iterator[None]:
    """Raises a rank's original error in place of torch's summary, which is not an `Exception`."""
    try:
        yield
    except dcp.CheckpointException as failure:
        raise next(iter(failure.failures.values()))[0] from None
