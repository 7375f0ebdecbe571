import uuid

import pytest
import sqlalchemy

from tests.harness.servers import mariadb_server


class Upstream:
    """An empty database, and a project whose source `shop` reads it."""

    def __init__(self, url, shop):
        self.url, self.shop = url, shop
        self.engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool)
        self.name = self.engine.dialect.name

    def __call__(self, *statements):
        with self.engine.begin() as connection:
            for statement in statements:
                connection.execute(sqlalchemy.text(statement.replace(":", "\\:")))

    def declare(self, config="", arguments="", shop=None):
        shop = self.shop = shop or self.shop
        shop.write(".dlt/secrets.toml", f'{shop.warehouse.secrets}[sources.shop]\ncredentials = "{self.url}"')
        shop.settings(extra=f"[sources.shop]\n{arguments}")
        shop.configure(config=f'uses = "dlt.sources.sql_database:sql_database"\n{config}')


@pytest.fixture(scope="session")
def mariadb_url():
    with mariadb_server() as url:
        yield url


@pytest.fixture
def sqlite(tmp_path, shop):
    return Upstream(f"sqlite:///{tmp_path}/upstream.db", shop)


@pytest.fixture
def postgres(postgres_warehouse, shop):
    postgres_warehouse.query(f"create database {postgres_warehouse.dataset}")
    return Upstream(postgres_warehouse.url.replace("/warehouse", f"/{postgres_warehouse.dataset}"), shop)


@pytest.fixture
def mariadb(mariadb_url, shop):
    name = f"test_{uuid.uuid4().hex}"
    Upstream(mariadb_url, shop)(f"create database {name}")
    return Upstream(f"{mariadb_url}/{name}", shop)


@pytest.fixture(params=["sqlite", *(pytest.param(n, marks=pytest.mark.services) for n in ("postgres", "mariadb"))])
def upstream(request):
    return request.getfixturevalue(request.param)
