"""Writes to the package what its commit needs for the quarantine: the rejected rows, and the keys of the others."""

from collections import Counter
from collections.abc import Callable, Collection
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dlt_ops_provider.checks.batch import Row
from dlt_ops_provider.checks.engine import Reason
from dlt_ops_provider.checks.keys import SeenKeys
from dlt_ops_provider.checks.violations import in_words, to_json
from dlt_ops_provider.project import Source
from dlt_ops_provider.store.quarantine import RowState
from dlt_ops_provider.store.row_json import nth_repeat, without_secrets

_PASSED_KEYS = "passed.keys"
"""A Parquet file with the key and version of each row that has passed. `part` is the number of its `Part`."""
_PASSED = pa.schema(
    dict.fromkeys(("row_id", "row_scope", "value"), pa.string())
    | dict.fromkeys(("part", "file_rank", "place"), pa.int64())
)
_ROWS_AT_ONCE = 5000


def read_passed(folder: Path, part: int) -> Any:
    file = folder / _PASSED_KEYS
    return pq.read_table(file, filters=[("part", "=", part)]) if file.exists() else _PASSED.empty_table()


class QuarantineWriter:
    """One run's."""

    def __init__(self, source: Source, run_id: str, folder: Path, write: Callable[[list[Row]], None]) -> None:
        self._source, self._run_id, self._folder, self._write = source, run_id, folder, write
        self._rejected_at = datetime.now(UTC)
        self._rejected: list[Row] = []
        self._digests, self._repeats = SeenKeys(), Counter[str]()
        self._taken: dict[str, Collection[str]] = {}
        self._passed: list[Any] = []
        self._passed_rows = 0
        self._passed_file: Any = None

    def add_rejected(self, row: Row, reasons: list[Reason], taken: Collection[str] = ()) -> None:
        """`row` has the columns of `_dlt_rejected` that describe the row itself. `taken` are keys of other rows."""
        if taken:
            self._taken[row["row_key"]] = taken
        assertions = list({id(reason.assertion): reason.assertion for reason in reasons}.values())
        params, violations = [each.params for each in assertions], [reason.violation for reason in reasons]
        shown = without_secrets(row["row_json"])
        rejection = {
            "pipeline_name": self._source.pipeline_name,
            "source_section": self._source.name,
            "assertion_type": ", ".join(each.type for each in assertions),
            "assertion_params": params[0] if len(params) == 1 else f"[{', '.join(params)}]",
            "violation": in_words(violations).replace("\0", "\\x00"),
            "violations": to_json(violations),
            "row_shown": None if shown == row["row_json"] else shown,
            "state": RowState.OPEN.value,
            "times_rejected": 1,
            **dict.fromkeys(("run_id", "first_run_id"), self._run_id),
            **dict.fromkeys(("rejected_at", "first_rejected_at"), self._rejected_at),
        }
        self._rejected.append(row | rejection)
        if len(self._rejected) >= _ROWS_AT_ONCE:
            self._flush_rejected()

    def add_passed(self, keys: Any) -> None:
        self._passed.append(keys.select(_PASSED.names).cast(_PASSED))
        self._passed_rows += len(keys)
        if self._passed_rows >= 10 * _ROWS_AT_ONCE or len(self._passed) >= _ROWS_AT_ONCE:
            self._flush_passed()

    def close(self) -> None:
        self._flush_rejected()
        self._flush_passed()
        if self._passed_file:
            self._passed_file.close()

    def _flush_rejected(self) -> None:
        """Equal rows of one run are so many rows, so each repeat gets a key of its own."""
        rows, self._rejected = self._rejected, []
        if not rows:
            return
        digests = np.array([int(row["row_key"][:15], 16) for row in rows], np.int64)
        repeats = self._digests.repeats(digests)
        may_be_taken = {at for at, row in enumerate(rows) if row["row_key"] in self._taken}
        for at in sorted(repeats.known | repeats.shared | may_be_taken):
            key = rows[at]["row_key"]
            earlier = self._repeats.get(key, int(at in repeats.known))
            while nth_repeat(key, earlier) in self._taken.get(key, ()):
                earlier += 1
            rows[at]["row_key"], self._repeats[key] = nth_repeat(key, earlier), earlier + 1
        self._digests.add(digests, ())
        self._write(rows)

    def _flush_passed(self) -> None:
        if self._passed:
            self._passed_file = self._passed_file or pq.ParquetWriter(
                self._folder / _PASSED_KEYS, _PASSED, use_dictionary=False
            )
            self._passed_file.write_table(pa.concat_tables(self._passed))
            self._passed, self._passed_rows = [], 0
