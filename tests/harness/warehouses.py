"""The destinations under test, each read through its own driver rather than through the product."""

import uuid
from contextlib import closing, contextmanager

import duckdb


class Warehouse:
    """A destination with a dataset that no other test uses."""

    destination: str
    config = ""
    """TOML for .dlt/config.toml."""
    secrets = ""
    """TOML for .dlt/secrets.toml."""

    def __init__(self):
        self.dataset = f"test_{uuid.uuid4().hex[:10]}"

    def query(self, sql):
        """The rows of a statement, as tuples. Unqualified table names resolve in the dataset."""
        with self.session() as query:
            return query(sql)

    def session(self):
        """A context with a function like `query`, on one connection."""
        raise NotImplementedError

    def drop(self):
        """Free what the dataset takes up on a server."""

    def tables(self):
        rows = self.query(f"select table_name from information_schema.tables where table_schema = '{self.dataset}'")
        return {name for (name,) in rows}

    def columns(self, table):
        where = f"table_schema = '{self.dataset}' and table_name = '{table}'"
        return {name for (name,) in self.query(f"select column_name from information_schema.columns where {where}")}

    def quote(self, name):
        return '"{}"'.format(name.replace('"', '""'))


class DuckDB(Warehouse):
    destination = "duckdb"

    def __init__(self, file):
        super().__init__()
        self.file = file
        self.config = ""
        self.secrets = f'[destination.duckdb]\ncredentials = "{file}"\n'

    @contextmanager
    def session(self):
        with duckdb.connect(self.file) as connection:
            connection.execute(f"create schema if not exists {self.dataset}; use {self.dataset}; set timezone = 'UTC'")
            yield lambda sql: connection.execute(sql).fetchall()


class Postgres(Warehouse):
    destination = "postgres"

    def __init__(self, url):
        super().__init__()
        self.url = url
        self.secrets = f'[destination.postgres]\ncredentials = "{url}"\n'

    def drop(self):
        self.query(f"drop schema if exists {self.dataset}, {self.dataset}_staging_shop cascade")

    @contextmanager
    def session(self):
        import psycopg

        options = f"-csearch_path={self.dataset} -ctimezone=UTC"
        with closing(psycopg.connect(self.url, autocommit=True, options=options)) as connection:
            yield lambda sql: cursor.fetchall() if (cursor := connection.execute(sql)).description else []
