"""`exclude_columns`: fields that are taken out of each row before anything else sees it."""

from typing import Any

from dlt_ops_provider.checks.batch import Batch, TableBatch, is_table
from dlt_ops_provider.rows.personal.fields import AnyBatch, Fields
from dlt_ops_provider.tables.values import plain


class Exclusion(Fields):
    """One resource's."""

    def drops(self, field: str) -> bool:
        return bool(self) and self._column(field, [], _gone) is None

    def without(self, row: Any) -> Any:
        """A row, or the rows of a table, without those fields."""
        if is_table(row):
            return self.trimmed(Batch(TableBatch(row).rows)).items
        return self.changed(row, _gone) if self and isinstance(plain(row), dict) else row

    def trimmed(self, batch: AnyBatch) -> AnyBatch:
        return self.changed_batch(batch, _gone)

    def trimmed_value(self, name: str, value: Any) -> Any:
        return self.changed(value, _gone, name)


def _gone(path: str, values: list[Any]) -> None:
    return None
