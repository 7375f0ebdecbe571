"""A full refresh: the new rows wait in staging, and take the place of the old in the commit that stores the cursor."""

from collections.abc import Collection, Iterator
from datetime import UTC, datetime

from dlt.common.schema import Schema, utils
from dlt.common.schema.typing import TTableSchema

from dlt_ops_provider.destinations.adapter import DestinationAdapter
from dlt_ops_provider.errors import DestinationCapabilityError


class Swap:
    """For the top-level tables of one load. They keep their identity, so views and grants survive."""

    def __init__(self, adapter: DestinationAdapter, schema: Schema, roots: Collection[str]) -> None:
        self._adapter, self._schema = adapter, schema
        self.chains = {
            root: [each for each in utils.get_nested_tables(schema.tables, root) if utils.has_table_seen_data(each)]
            for root in roots
        }
        self.tables = {table["name"] or "": table for chain in self.chains.values() for table in chain}
        if (most := adapter.most_tables_in_a_transaction) and len(self.tables) >= most:
            raise DestinationCapabilityError(
                f"a full refresh of {len(self.tables)} tables is more than one transaction takes here; "
                f"name resources that have fewer than {most} between them"
            )

    def clear_staging(self) -> None:
        """dlt leaves an earlier load's rows in a child table that gets none."""
        for name in self.tables:
            self._adapter.execute(f"DELETE FROM {self._names(name)[1]} WHERE TRUE")

    def commit(self, load_id: str) -> None:
        adapter, schema = self._adapter, self._schema
        row = {
            "load_id": adapter.literal(load_id),
            "schema_name": adapter.literal(schema.name),
            "status": "0",
            "inserted_at": adapter.literal(datetime.now(UTC).isoformat()),
            "schema_version_hash": adapter.literal(schema.version_hash),
        }
        landed = f"({', '.join(map(adapter.column, row))}) VALUES ({', '.join(row.values())})"
        swaps = [statement for table in self.tables.values() for statement in self._swap(table)]
        adapter.atomically([*swaps, f"INSERT INTO {adapter.table('_dlt_loads')} {landed}"])

    def _swap(self, table: TTableSchema) -> Iterator[str]:
        """Not by TRUNCATE, after which a reader whose snapshot is older would see no rows at all."""
        live, staged = self._names(table["name"] or "")
        columns = ", ".join(map(self._adapter.quote, self._schema.get_table_columns(table["name"] or "")))
        yield f"DELETE FROM {live} WHERE TRUE"
        yield f"INSERT INTO {live} ({columns}) SELECT {columns} FROM {staged}"

    def _names(self, table: str) -> tuple[str, str]:
        return self._adapter.client.sql_client.get_qualified_table_names(table)
