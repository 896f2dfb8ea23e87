"""What a dataset takes from its parent's vocabulary: aged entries, free rows and stored files."""

import posixpath
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import chains, dataset_files, vocabulary_chain
from xdeepfm.pipelines.artifacts.dataset import Ageing, FieldInfo, StoredDataset, to_hours
from xdeepfm.pipelines.artifacts.vocabulary_chain import STATE_COLUMNS, Header, LinkInfo
from xdeepfm.pipelines.engine.base import Engine
from xdeepfm.pipelines.features.bags import FIRST_ID

ENTRY_BYTES = 64  # an estimate for each value of a parent's vocabulary


@dataclass(frozen=True)
class FreeRows:
    """The file that lists the rows of a table that no value of the parent keeps."""

    path: str
    count: int


@dataclass(frozen=True)
class ParentVocabulary:
    """The vocabulary of an earlier dataset, as it ages: counts halve, and idle values leave."""

    urls: list[str]
    tables: list[str]  # those of the new dataset. The parent's other tables are dropped
    days: float  # the parent's age
    ageing: Ageing
    estimated_bytes: int

    @classmethod
    def of(cls, parent: StoredDataset, tables: list[str], ageing: Ageing) -> "ParentVocabulary":
        urls = [parent.url_of(path) for path in parent.vocabulary]
        infos = [parent.fields[name] for name in tables if name in parent.fields]
        values = sum(max(info.cardinality or 0, info.table_rows) for info in infos)
        return cls(urls, tables, parent.days, ageing, values * ENTRY_BYTES)

    def entries(self, file_number: int, columns: list[str] | None = None) -> Iterator[pa.Table]:
        """Yields the entries of one file that are not evicted, aged by the new days."""
        url, tables = self.urls[file_number], pa.array(self.tables, pa.string())
        for stored in dataset_files.vocabulary_batches(url, columns, _remedy(url)):
            own = pa.table(stored.filter(pc.is_in(stored["table"], tables)))
            if len(own := vocabulary_chain.aged(own, to_hours(self.days), self.days, self.ageing)):
                yield own

    def write_free_rows(
        self, engine: Engine, fields: Mapping[str, FieldInfo], build: str
    ) -> dict[str, FreeRows]:
        """Lists the rows of each table that no value keeps."""
        evict_days = self.ageing.evict_days or np.inf
        tables = [
            (name, info.table_rows)
            for name in sorted(self.tables)
            if (info := fields.get(name)) and (info.free_rows or info.longest_idle >= evict_days)
        ]

        def write(task: int) -> FreeRows | None:
            name, size = tables[task]
            is_free = np.arange(size, dtype=np.int32) >= FIRST_ID
            for file_number in range(len(self.urls)):
                for kept in self.entries(file_number, STATE_COLUMNS):
                    ids = kept["id"].filter(pc.equal(kept["table"], name))
                    is_free[ids.drop_null().to_numpy()] = False
            if not len(rows := np.flatnonzero(is_free)):
                return None
            path = dataset_files.write_freed(build, self.tables.index(name), rows)
            return FreeRows(path, len(rows))

        written = engine.call(len(tables), write) if tables else []
        return {name: rows for (name, _), rows in zip(tables, written, strict=True) if rows}


def _remedy(url: str) -> str:
    return chains.remedy(url) if chains.version_of(url) else dataset_files.REBUILD


@dataclass(frozen=True)
class ParentChain:
    """The links that a new version's changes are stored over."""

    links: list[chains.Link]  # as the new manifest lists them
    infos: list[LinkInfo]  # `for_range` sets their paths

    @classmethod
    def of(
        cls, engine: Engine, parent: StoredDataset, header: Header, entry_bytes: int, folder: str
    ) -> "ParentChain | None":
        """Returns None if the dataset in `folder`, with this header, must be a whole copy."""
        if not (parent.vocabulary and chains.can_inherit(parent.url, folder)):
            return None
        url = parent.url_of(parent.vocabulary[0])
        before = dataset_files.read_vocabulary_header(url, _remedy(url))
        if before is None or before.tables != header.tables:
            return None
        # Every link is aged by the newest settings, so those must have held for all of them.
        if before.earlier and replace(before.ageing, days=0) != replace(header.ageing, days=0):
            return None
        sizes = chains.sizes(parent.inherited)
        sizes.append(sum(storage.size(parent.url_of(path)) for path in parent.vocabulary))
        if not chains.allowance(sum(sizes) + entry_bytes, sizes):  # no whole copy is larger
            return None

        parent_url, paths = parent.url, parent.vocabulary
        inherited = [file for link in parent.inherited for file in link]

        def verify_and_list(task: int) -> chains.ChainFile:
            for file in inherited[task :: len(paths)]:
                file.listed(parent_url).verify()
            return chains.ChainFile.of(parent_url, paths[task])

        links = [*parent.inherited, engine.call(len(paths), verify_and_list)]
        infos = [*before.earlier, LinkInfo(before.days, before.bits, [])]
        return cls(chains.inherit(links, parent_url, folder), infos)

    def for_range(self, header: Header, build: str) -> list[LinkInfo]:
        """Returns the links with those of their files that overlap the header's range."""
        folder, own_folder = posixpath.dirname(build), dataset_files.vocabulary_folder(build)
        infos = []
        for info, link in zip(self.infos, self.links, strict=True):
            ranges = vocabulary_chain.overlapping_ranges(header.key_range, header.bits, info.bits)
            files = (file for file in link if dataset_files.key_range_of(file.path) in ranges)
            infos.append(replace(info, paths=[f.inherited(folder, own_folder).path for f in files]))
        return infos
