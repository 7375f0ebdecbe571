"""Faults inside this process."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from dlt.load import Load

from dlt_ops_provider.destinations.adapter import DestinationAdapter
from dlt_ops_provider.destinations.bigquery import BigQueryAdapter
from dlt_ops_provider.destinations.lake.commit import Commit
from dlt_ops_provider.destinations.postgres import PostgresAdapter


@contextmanager
def dying_before_commit() -> Iterator[None]:
    """A load does all of its work, and dies in the place of its COMMIT, or of the write of a lake's head."""
    death: Any = RuntimeError("died before the commit")
    with (
        patch.object(DestinationAdapter, "before_commit", side_effect=death),
        patch.object(PostgresAdapter, "before_commit", side_effect=death),
        patch.object(BigQueryAdapter, "atomically", side_effect=death),
        patch.object(Commit, "finish", side_effect=death),
        patch.object(Load, "complete_package", side_effect=death),  # an adoption is a load of dlt's own
    ):
        yield
