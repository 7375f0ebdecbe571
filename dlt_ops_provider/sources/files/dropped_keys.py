"""The keys that rewritten files no longer have. Where another file has one, its version takes the row's place."""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from dlt.common.schema.typing import TTableSchema

from dlt_ops_provider.checks.batch import Batch
from dlt_ops_provider.destinations.sql import select
from dlt_ops_provider.destinations.target import Target
from dlt_ops_provider.rows.identity import fetched_column, stored_column, types_of
from dlt_ops_provider.rows.personal.hashing import Hashing
from dlt_ops_provider.rows.pipe.read import BadLines, Read
from dlt_ops_provider.sources.files.content import SourceFile
from dlt_ops_provider.sources.files.memory import FileMemory, Unread
from dlt_ops_provider.tables.key_text import key_text
from dlt_ops_provider.tables.own import FILE

log = logging.getLogger(__name__)


class DroppedKeys:
    """Starts with all the keys that the table has from the rewritten files, and forgets each that is read again."""

    def __init__(
        self, target: Target, table: TTableSchema, key: Sequence[str], ranks: Mapping[str, int], hashing: Hashing
    ) -> None:
        """`ranks` has the rank of each rewritten file, by its name."""
        assert target.adapter
        self._rewritten = ranks
        self._key, self._types = key, partial(types_of, table["columns"], target.storage)
        self._hashing, sql = hashing, target.adapter.sql
        query = select(
            [*(sql.column(name, "t") for name in key), sql.own(FILE, "t")],
            sql.table(table["name"] or "", "t"),
            sql.among(sql.own(FILE, "t"), list(ranks)),
        )
        with target.connected():
            rows = target.adapter.run(query)
        columns = [fetched_column([row[at] for row in rows], self._types(name)) for at, name in enumerate(key)]
        self._stored, keys = pa.table(columns, names=list(key)), key_text(columns).to_pylist()
        self._ranks = {key: ranks.get(row[-1], 0) for key, row in zip(keys, rows, strict=True)}
        self.keys: set[str] = set(keys)
        self._read_from: dict[int, set[str]] = defaultdict(set)
        """By rank, the keys that the run has read from an earlier file than their own."""
        self._with_keyless_line: set[int] = set()
        """The ranks of the files with a line whose key cannot be read, and which may stand for any row."""

    def note(self, batch: Batch, rank: int) -> None:
        """Note that the run has read these rows from the file of this rank."""
        keys = self._keys_of(batch)
        if isinstance(batch, BadLines) or None in keys:
            self._with_keyless_line.add(rank)
        for key in self.keys.intersection(keys):
            if rank < self._ranks[key]:
                self._read_from[rank].add(key)
            else:
                self.keys.remove(key)

    def rows_in_other_files(
        self, items: list[Any], memory: FileMemory, rows_of: Callable[[Unread], Iterator[Read]]
    ) -> Iterator[Read]:
        """For each dropped key, read its rows from the latest other file that has it."""
        files = [(memory.records[file.path], file) for file in map(SourceFile, items)]
        memory.mark_absent_as_stale({file.path for _, file in files})
        for record, file in sorted(files, key=lambda pair: pair[0].rank, reverse=True):
            self.keys -= self._read_from[record.rank]
            if self.keys and record.name and record.name not in self._rewritten:
                found = set()
                for read in rows_of(Unread(file, record.name, record.rank)):
                    keys = self._keys_of(read.batch)
                    if wanted := [at for at, key in enumerate(keys) if key in self.keys]:
                        found.update(keys)
                        yield Read(read.batch.take(wanted), read.form, read.origin)
                self.keys -= found

    def in_no_file(self, names: Collection[str]) -> Any:
        """Once the other files have been searched, a table of the keys that these files have surely lost."""
        ranks = {self._rewritten[name] for name in names}
        lost = {key for key in self.keys if self._ranks[key] in ranks}
        sure = {key for key in lost if self._ranks[key] not in self._with_keyless_line}
        if len(sure) < len(lost):
            log.warning(
                "%s row(s) that a rewritten file seems to lack stay, as it has a quarantined line without a key",
                f"{len(lost) - len(sure):,}",
            )
        return self._stored.filter(pc.is_in(key_text(self._stored.columns), pa.array(sure, pa.string())))

    def _keys_of(self, batch: Batch) -> list[Any]:
        if isinstance(batch, BadLines) or not len(batch):
            return []
        batch = self._hashing.hashed(batch)
        return list(key_text([stored_column(batch, name, self._types(name)) for name in self._key]).to_pylist())
