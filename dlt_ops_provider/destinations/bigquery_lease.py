"""A lock on BigQuery: the one row of a table of its own, taken by an UPDATE and timed by the server's clock.

Two UPDATEs of one row conflict. BigQuery commits the first, and runs the other again on the new row or fails it.
"""

import hashlib
import logging
import random
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from google.api_core.exceptions import Forbidden, NotFound

from dlt_ops_provider.destinations.bigquery_jobs import patiently
from dlt_ops_provider.errors import ConnectionLostError, DestinationError

log = logging.getLogger(__name__)

_FREE = "(holder IS NULL OR expires_at <= CURRENT_TIMESTAMP())"


class Lease:
    """One attempt to hold `name` in the dataset of a connected dlt client."""

    def __init__(self, client: Any, name: str, seconds: int) -> None:
        self._name, self._sql, self._seconds = name, client.sql_client, seconds
        self._native = self._sql.native_connection
        # A table for each name, because BigQuery's limits on DML are for each table.
        table = client.schema.naming.normalize_table_identifier(f"_dlt_ops_lock_{name}")
        self._table = self._sql.make_qualified_table_name(table)
        self._token = uuid.uuid4().hex
        self._mine = f"holder = '{self._token}'"
        self._trusted_until = 0.0
        self._renewing = threading.Lock()
        self.job_prefix = f"dlt_ops_{hashlib.sha256(self._table.encode()).hexdigest()[:16]}_"
        """How the id of each job starts that any holder of this name sends."""

    @contextmanager
    def held(self, lock_timeout: timedelta) -> Iterator[bool]:
        """Hold the lease, with the jobs of earlier holders ended. False if that takes longer than `lock_timeout`."""
        deadline = time.monotonic() + lock_timeout.total_seconds()
        if not _poll(self._take, deadline):
            yield False
            return
        done = threading.Event()
        threading.Thread(target=self._keep, args=(done,), name=f"lease on {self._name}", daemon=True).start()
        try:
            # A killed holder's jobs run on, and could commit after our sweep.
            yield _poll(self._no_jobs_are_left, deadline)
        finally:
            done.set()
            try:
                patiently(lambda: self._query(f"UPDATE {self._table} SET holder = NULL WHERE {self._mine}"))
            except Exception as error:
                log.warning("The lock on %s was not released, and ends in %s s: %s", self._name, self._seconds, error)

    def check(self) -> None:
        """Raise if the lease is lost. Asks BigQuery only when less than half of it is known to be left."""
        if time.monotonic() < self._trusted_until:
            return
        with self._renewing:
            if time.monotonic() >= self._trusted_until and not self._extend(self._mine):
                raise ConnectionLostError(f"the lock on {self._name} expired, and another load has taken it")

    def confirm(self) -> None:
        """Raise if the lease is lost, asking BigQuery: this machine's clock stops while it is suspended."""
        if not self._matches(f"{self._mine} AND NOT {_FREE}"):
            self._trusted_until = 0.0
        self.check()

    def _take(self) -> bool:
        try:
            free = self._matches(_FREE)  # waiters only read, which leaves the table's DML quota to the holder
        except NotFound:
            self._create()
            free = True
        return free and self._extend(f"{_FREE} OR {self._mine}")  # ours already, if the library repeats the request

    def _create(self) -> None:
        row = "SELECT CAST(NULL AS STRING) AS holder, CURRENT_TIMESTAMP() AS expires_at"
        _ensure(self._sql.has_dataset, self._sql.create_dataset)
        _ensure(self._exists, lambda: self._query(f"CREATE TABLE IF NOT EXISTS {self._table} AS {row}"))

    def _exists(self) -> bool:
        try:
            return self._matches("TRUE")
        except NotFound:
            return False

    def _extend(self, condition: str) -> bool:
        expiry = f"TIMESTAMP_ADD(CURRENT_TIMESTAMP(), INTERVAL {self._seconds} SECOND)"

        def update() -> bool:
            asked = time.monotonic()
            result = self._query(f"UPDATE {self._table} SET {self._mine}, expires_at = {expiry} WHERE {condition}")
            self._trusted_until = asked + self._seconds / 2 if result.num_dml_affected_rows else 0.0
            return bool(result.num_dml_affected_rows)

        return patiently(update)

    def _keep(self, done: threading.Event) -> None:
        while not done.wait(self._seconds / 4):
            try:
                with self._renewing:
                    if not self._extend(self._mine):
                        return
            except Exception as error:
                log.warning("The lock on %s was not renewed: %s", self._name, error)

    def _no_jobs_are_left(self) -> bool:
        try:
            return not any(
                job.job_id.startswith(self.job_prefix)
                for state in ("pending", "running")  # in the order of a job's life, so that none slips between
                for job in self._native.list_jobs(state_filter=state)
            )
        except Forbidden as error:
            raise DestinationError(
                f"the lock on {self._name} needs to list the account's own BigQuery jobs; "
                f"grant it roles/bigquery.user on the project: {error.message}"
            ) from error

    def _matches(self, condition: str) -> bool:
        return bool(list(self._query(f"SELECT 1 FROM {self._table} WHERE {condition}")))

    def _query(self, statement: str) -> Any:
        # The class's method goes round `Jobs`, which would check this very lease. Each statement is safe to repeat.
        return type(self._native).query_and_wait(self._native, statement)


def _poll(condition: Callable[[], bool], deadline: float) -> bool:
    pause = 0.5
    while not condition():
        if (left := deadline - time.monotonic()) <= 0:
            return False
        time.sleep(min(left, random.uniform(pause / 2, pause)))
        pause = min(pause * 2, 10)
    return True


def _ensure(exists: Callable[[], bool], create: Callable[[], object]) -> None:
    """Create something that others may be creating too. However ours fails, it is enough that one succeeded."""

    def attempt() -> None:
        if not exists():
            try:
                create()
            except Exception:
                if not exists():
                    raise

    patiently(attempt)
