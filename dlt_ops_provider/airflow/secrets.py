"""Airflow's Variables and Connections as secret backends. Airflow is imported only when a secret is fetched."""

import json
from pathlib import Path
from typing import Any

from dlt_ops_provider.errors import SecretError
from dlt_ops_provider.project import redaction

_DRIVERS = {"postgres": "postgresql", "mysql": "mysql+pymysql", "mssql": "mssql+pyodbc", "oracle": "oracle+oracledb"}
_DATABASES = {*_DRIVERS, "postgresql", "redshift", "snowflake", "clickhouse", "trino"}
# Airflow's Postgres hook reads these itself; the driver would refuse them.
_HOOK_OPTIONS = {
    "iam",
    "redshift",
    "cursor",
    "cluster-identifier",
    "aws_conn_id",
    "sqlalchemy_scheme",
    "sqlalchemy_query",
}


class VariableBackend:
    """`airflow_var = "NAME"`"""

    def fetch(self, reference: str) -> object:
        from airflow.sdk import Variable

        value = Variable.get(reference, default=None)
        if not value:
            state = "is empty" if value == "" else "does not exist"
            raise SecretError(f"Airflow Variable {reference!r} {state}; set it under Admin > Variables")
        redaction.remember(value)
        return value


class ConnectionBackend:
    """`airflow_conn = "ID"`, in the form that dlt takes as credentials for that type of Connection."""

    def fetch(self, reference: str) -> object:
        from airflow.sdk import Connection
        from airflow.sdk.exceptions import AirflowNotFoundException

        try:
            connection = Connection.get(reference)
        except AirflowNotFoundException:
            raise SecretError(
                f"Airflow Connection {reference!r} does not exist; add it under Admin > Connections"
            ) from None
        extra: dict[str, Any] = connection.extra_dejson
        redaction.remember([connection.password, _sensitive(extra)])
        kind = connection.conn_type or ""
        if kind in ("duckdb", "sqlite"):
            file = connection.host or connection.schema
            return file if kind == "duckdb" else f"sqlite:///{file}"
        if kind in _DATABASES:
            return _database_url(connection, kind, extra)
        if kind in ("google_cloud_platform", "gcpbigquery"):
            return _service_account(reference, extra)
        if kind == "aws":
            fields = {"aws_access_key_id": connection.login, "aws_secret_access_key": connection.password, **extra}
        else:
            fields = {"host": connection.host, "port": connection.port, "database": connection.schema, **extra}
            fields |= {"username": connection.login, "password": connection.password}
        return {key: value for key, value in fields.items() if value not in (None, "")}


def _database_url(connection: Any, kind: str, extra: dict[str, Any]) -> str:
    from sqlalchemy import URL

    return URL.create(
        extra.get("sqlalchemy_scheme") or _DRIVERS.get(kind, kind),
        connection.login or None,
        connection.password or None,
        connection.host or None,
        connection.port,
        connection.schema or None,
        {key: str(value) for key, value in extra.items() if key not in _HOOK_OPTIONS},
    ).render_as_string(hide_password=False)


def _service_account(reference: str, extra: dict[str, Any]) -> object:
    """The key as one JSON string: given field by field, dlt ignores its `token_uri`."""
    if path := extra.get("key_path"):
        try:
            extra = {"keyfile_dict": Path(path).read_text(encoding="utf-8-sig")}
        except OSError as error:
            raise SecretError(f"Airflow Connection {reference!r}: cannot read {path}: {error.strerror}") from None
    if key := extra.get("keyfile_dict"):
        return key if isinstance(key, str) else json.dumps(key)
    return {"project_id": extra["project"]} if extra.get("project") else {}  # dlt then uses the machine's own identity


def _sensitive(extra: dict[str, Any]) -> list[Any]:
    return [
        value for key, value in extra.items() if any(word in key.lower() for word in ("key", "secret", "token", "pass"))
    ]
