"""A top-level table and its nested tables, with the rows that a load has staged for them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from sqlglot import exp

from dlt_ops_provider.destinations.adapter import DestinationAdapter
from dlt_ops_provider.destinations.sql import Node, aliased, coalesce, exists, is_in, is_null, select, update
from dlt_ops_provider.tables.key_text import key_text
from dlt_ops_provider.tables.write_mode import WriteMode

ROW, SKIPPED, WHOLE_SCOPE = "_dlt_ops_row", "_dlt_ops_skipped", "_dlt_ops_whole_scope"
STAGING_COLUMNS = {
    ROW: {"name": ROW, "data_type": "bigint"},
    SKIPPED: {"name": SKIPPED, "data_type": "bool"},
    WHOLE_SCOPE: {"name": WHOLE_SCOPE, "data_type": "bool"},
}
"""What staging adds to a top-level row: its number, whether it must not land, and whether the load has all rows of its
merge key. `SKIPPED` is true or null."""


@dataclass
class StagedTable:
    """In every statement, a staged row is `s` and a row of the table itself is `t`."""

    adapter: DestinationAdapter
    chain: Sequence[Any]
    """The tables of dlt's schema, each after its parent."""
    staged: Mapping[str, Node]
    """The staging tables by table. A nested table without new rows has none."""

    @property
    def root(self) -> Any:
        return self.chain[0]

    @property
    def mode(self) -> WriteMode:
        return WriteMode.of(self.root)

    def rows(self, table: Any = None) -> Node:
        return aliased(self.staged[(table or self.root)["name"]], "s")

    def live(self, table: Any = None) -> Node:
        return self.adapter.sql.table((table or self.root)["name"], "t")

    def number(self) -> Node:
        return self.adapter.sql.column(ROW, "s")

    def load_id(self) -> Node:
        """The load id of the table's row, or empty text if it has none."""
        return coalesce(self.adapter.sql.own("_dlt_load_id", "t"), self.adapter.sql.value(""))

    def has_key(self) -> Node:
        """The condition that the table has a staged row's key."""
        return exists(self.live(), self.adapter.sql.join_on(self.mode.key, "t", "s"))

    def is_not_skipped(self) -> Node:
        return is_null(self.adapter.sql.column(SKIPPED, "s"))

    def skip(self, condition: Node) -> None:
        """Mark the staged rows that meet a condition."""
        self.adapter.run(update(self.rows(), [(self.adapter.sql.column(SKIPPED), exp.true())], condition))

    def skip_joined(self, on: Node, condition: Node) -> None:
        """Mark the staged rows that meet a condition together with a row of the table."""
        pairs = select([self.number()], self.rows(), condition).join(self.live(), on=on, copy=False)
        self.skip(is_in(self.number(), pairs))

    def keep_skipped_scopes(self) -> None:
        """Keep the merge from deleting the table's rows under the merge keys of the rows skipped so far."""
        sql = self.adapter.sql
        self.adapter.run(update(self.rows(), [(sql.column(WHOLE_SCOPE), exp.false())], sql.column(SKIPPED, "s")))

    def with_children(self, condition: Node, *, staged: bool) -> list[tuple[Any, Node]]:
        """Each table, with the condition for its rows that are or belong to top-level rows that meet `condition`."""
        sql, alias = self.adapter.sql, "s" if staged else "t"
        found = {self.root["name"]: (self.root, condition)}
        for table in self.chain[1:]:
            if staged and table["name"] not in self.staged:
                continue
            parent, of_parent = found[table["parent"]]
            parents = select([sql.own("_dlt_id", alias)], self.rows(parent) if staged else self.live(parent), of_parent)
            found[table["name"]] = table, is_in(sql.own("_dlt_parent_id", alias), parents)
        return list(found.values())


def with_staging_columns(
    batches: Iterator[Any], merge_key: Sequence[str], incomplete_scopes: Sequence[str]
) -> Iterator[Any]:
    first, incomplete = 0, pa.array(incomplete_scopes, pa.string())
    for batch in batches:
        is_whole = pa.repeat(True, len(batch))
        if len(incomplete):
            is_whole = pc.invert(pc.is_in(key_text([batch[name] for name in merge_key]), incomplete))
        numbered = batch.append_column(ROW, pa.array(np.arange(first, first + len(batch))))
        yield numbered.append_column(SKIPPED, pa.nulls(len(batch), pa.bool_())).append_column(WHOLE_SCOPE, is_whole)
        first += len(batch)
