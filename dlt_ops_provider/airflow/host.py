"""A task on an Airflow worker, as the place where a stage runs."""

import logging
from typing import Any, ClassVar
from urllib.parse import urlsplit

from airflow.sdk import Context, ObjectStoragePath
from airflow.sdk.exceptions import AirflowRuntimeError
from airflow.sdk.io import has_fs
from fsspec import AbstractFileSystem

from dlt_ops_provider.airflow import CLEAR_FROM_EXTRACT
from dlt_ops_provider.airflow.secrets import get_connection
from dlt_ops_provider.errors import ConfigError, SecretError
from dlt_ops_provider.project.host import Host, connection_in

log = logging.getLogger(__name__)


class AirflowHost(Host):
    """Secrets must come from where the config says, and the hand-off may use a Connection."""

    prefers_local_secrets: ClassVar[bool] = False

    def __init__(self, context: Context) -> None:
        self._task_instance: Any = context["ti"]
        self._store = context["task_state_store"]
        self._dag_run = context.get("dag_run")

    def user(self) -> str:
        """Whoever has triggered the DAG run."""
        return getattr(self._dag_run, "triggering_user_name", None) or super().user()

    def storage(self, url: str) -> tuple[AbstractFileSystem, str] | None:
        parts = urlsplit(url)
        if not (conn_id := connection_in(url)):
            return super().storage(url)
        try:
            # Given a Connection that does not exist, Airflow's hooks carry on with the machine's own credentials.
            get_connection(conn_id)
        except SecretError as error:
            raise SecretError(f"handoff_url {url}: {error}") from None
        if not has_fs(parts.scheme):
            raise ConfigError(
                f"handoff_url {url}: no installed Airflow provider handles {parts.scheme}://; install one on every "
                "worker, such as apache-airflow-providers-amazon[s3fs] for s3://"
            )
        path = ObjectStoragePath(url)
        return path.fs, path.path

    def log_refusal(self, refusal: str) -> None:
        log.error("%s\n%s", refusal, CLEAR_FROM_EXTRACT)

    def first_time(self, key: str) -> bool:
        seen = self._store.get(key)
        self._store.set(key, True)
        return not seen

    def dag_run_ended(self, dag_id: str, dag_run_id: str) -> bool:
        try:
            return self._task_instance.get_dagrun_state(dag_id, dag_run_id) in ("success", "failed")
        except (AirflowRuntimeError, AssertionError, AttributeError):
            return False  # deleted, or another deployment's
