"""Saves and loads named tensors with `torch.distributed.checkpoint`.

Tensors are addressed by row and column, not by rank. A checkpoint therefore loads on any number of
ranks under any sharding plan, into larger tables, or piece by piece into one process. Tensors move
in blocks, so saving and loading need little memory.

Training always saves a whole checkpoint. `keep_only_changes` may later replace it by its difference
from its parent's, and `TensorReader` reads both forms alike.
"""

import contextlib
import io
import logging
import math
import os
import pickle
import posixpath
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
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
from xdeepfm.pipelines.artifacts import chains, checkpoint_changes
from xdeepfm.pipelines.artifacts.checkpoint import CHANGES, Checkpoint
from xdeepfm.pipelines.artifacts.checkpoint_changes import ChangedTensors, TensorInfo
from xdeepfm.pipelines.storage import stores

log = logging.getLogger(__name__)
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


class _WholeTensors(FsspecReader):
    """Reads the files that `write_tensors` wrote."""

    def __init__(self, url: str) -> None:
        super().__init__(os.curdir)  # given the URL, torch would connect with a client of its own
        cast(Any, self.fs).fs, self.path = stores.locate(url)
        self._index: dcp.Metadata = _Unpickler(
            io.BytesIO(storage.read_bytes(storage.join(url, ".metadata")))
        ).load()
        self.url = url
        self.infos = {
            name: TensorInfo(tuple(stored.size), stored.properties.dtype)
            for name, stored in self._index.state_dict_metadata.items()
            if isinstance(stored, metadata.TensorStorageMetadata)
        }

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self._index

    def load(self, parts: TensorParts) -> None:
        with stores.accessing(self.url), _unwrapping_rank_errors():
            dcp.load({}, storage_reader=self, planner=_LoadPlanner(parts), no_dist=True)

    def read_rows(self, name: str, start: int, stop: int) -> Tensor:
        shape = self.infos[name].shape
        rows = torch.empty(
            (stop - start, *shape[1:]) if shape else (), dtype=self.infos[name].dtype
        )
        self.load([(name, TensorPart(rows, (start, *[0] * len(shape))[: len(shape)], shape))])
        return rows.view(stop - start, -1)


class TensorReader:
    """Reads any part of a checkpoint's tensors, from the blocks that hold it."""

    def __init__(self, url: str) -> None:
        self.url, checkpoint = url, Checkpoint.read(url)
        self.stored: _WholeTensors | ChangedTensors
        if checkpoint and checkpoint.inherited:
            whole, *later = (link[0].url(url) for link in checkpoint.inherited)
            self.stored = _WholeTensors(posixpath.dirname(whole))
            for changes in (*later, storage.join(url, CHANGES)):
                self.stored = ChangedTensors(changes, self.stored)
        else:
            self.stored = _WholeTensors(url)

    def read_metadata(self) -> dcp.Metadata:
        """Returns torch's index. That of a chain has the shapes and types, and no chunks."""
        if isinstance(self.stored, _WholeTensors):
            return self.stored.read_metadata()
        return dcp.Metadata(
            {
                name: metadata.TensorStorageMetadata(
                    metadata.TensorProperties(info.dtype), torch.Size(info.shape), []
                )
                for name, info in self.stored.infos.items()
            }
        )

    def __contains__(self, name: str) -> bool:
        return name in self.stored.infos

    def names(self) -> list[str]:
        return list(self.stored.infos)

    def shape(self, name: str) -> tuple[int, ...]:
        return self.stored.infos[name].shape

    def rows(self, name: str) -> int:
        return self.shape(name)[0]

    def exported(self, name: str) -> str:
        """Returns the name of a parameter's averaged weights if it has any, else of its weights."""
        return checkpoint_changes.exported_name(name, self.stored.infos)

    def load(self, parts: TensorParts) -> None:
        """Fills the parts in place. Rows beyond the stored ones are left unchanged."""
        if isinstance(self.stored, _WholeTensors):
            self.stored.load(parts)
            return
        for name, part in parts:
            _load_from_chain(self.stored, name, part)


def _load_from_chain(stored: ChangedTensors, name: str, part: TensorPart) -> None:
    """Fills a part where it overlaps the stored tensor, one block of rows at a time."""
    shape, offsets = stored.infos[name].shape or (1,), part.offsets or (0,)
    target = torch.atleast_1d(part.tensor.detach())
    for dim, (size, offset) in enumerate(zip(shape, offsets, strict=True)):
        target = target.narrow(dim, 0, max(0, min(target.shape[dim], size - offset)))
    if not target.numel():
        return
    rows, *others = (slice(at, at + size) for at, size in zip(offsets, target.shape, strict=True))
    for start, stop in checkpoint_changes.row_ranges(
        rows.start, rows.stop, stored.block_rows(name)
    ):
        block = stored.read_rows(name, start, stop).view(-1, *shape[1:])
        target[start - rows.start : stop - rows.start].copy_(block[:, *others])


def keep_only_changes(checkpoint: Checkpoint, parent: Checkpoint) -> None:
    """Replaces a version's whole checkpoint by its difference from the one that it started from.

    It stays whole if it is small, or if the parent's chain has no room left. The manifest is
    switched before the whole files are removed, so this may be killed at any write and repeated.
    """
    if not checkpoint.inherited and chains.can_inherit(parent.url, checkpoint.url):
        checkpoint = _write_link(checkpoint, parent) or checkpoint
    checkpoint.remove_unlisted_files()


def _write_link(checkpoint: Checkpoint, parent: Checkpoint) -> Checkpoint | None:
    """Adds a checkpoint to its parent's chain and returns it, or None if it is to stay whole."""
    whole_bytes = _own_bytes(checkpoint)
    room = chains.allowance(whole_bytes, [*chains.sizes(parent.inherited), _own_bytes(parent)])
    if not room:
        return None
    for each in (checkpoint, parent):  # or else damaged values would get a valid checksum
        if damaged := each.damaged():
            url = chains.resolve(each.url, damaged[0])
            log.warning("The new version's checkpoint stays whole: %s is damaged or gone.", url)
            return None
    url = storage.join(checkpoint.url, CHANGES)
    own, earlier = TensorReader(checkpoint.url).stored, TensorReader(parent.url).stored
    try:
        checkpoint_changes.write_changes(url, own, earlier, BLOCK_VALUES, room)
    except checkpoint_changes.TooManyChangesError:
        return None
    parents_link = [chains.ChainFile.of(parent.url, name) for name in sorted(parent.files)]
    inherited = chains.inherit([*parent.inherited, parents_link], parent.url, checkpoint.url)
    linked = replace(checkpoint, files={CHANGES: storage.checksum(url) or 0}, inherited=inherited)
    linked.write_manifest()
    size = storage.size(url)
    log.info(
        f"The checkpoint keeps only the rows that changed: {size / 1e6:,.1f} MB, or "
        f"{size / whole_bytes:.1%} of a whole one."
    )
    return linked


def _own_bytes(checkpoint: Checkpoint) -> int:
    found = (storage.details(storage.join(checkpoint.url, name)) for name in checkpoint.files)
    return sum(details["size"] for details in found if details)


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
