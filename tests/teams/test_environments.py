"""Variables, profiles and tenants."""

import json
import sqlite3
from contextlib import closing

import pytest

from dlt_ops_provider import build_dags, table_asset
from dlt_ops_provider.errors import ConfigError, OwnershipError
from dlt_ops_provider.project import Project
from dlt_ops_provider.project.digest import as_parsed, digest_of

TENANTS = """
    @dlt.resource
    def orders(region=dlt.config.value):
        yield {"id": 1, "region": region}

    @dlt.source(name="shop")
    def source(token=dlt.secrets.value):
        return orders().add_map(lambda row: {**row, "token": token})
"""


def datasets(shop):
    found = shop.query("select table_schema from information_schema.tables where table_name = 'orders'")
    return sorted(name for (name,) in found)


def test_a_variable_wins_over_a_profile_which_wins_over_the_plain_files(shop, monkeypatch):
    shop.source(arguments="word=dlt.secrets.value, size=dlt.config.value", config='dataset = "plain"')
    shop.feed({"id": 1})
    shop.write(".dlt/prod.config.toml", '[sources.shop]\nsize = 1\ndlt_ops.dataset = "prod"')
    shop.write(".dlt/prod.secrets.toml", '[sources.shop]\nword = "only in prod"')
    assert shop.cli("pipeline", "run", "-s", "shop").exit_code == 1
    assert shop.cli("--profile", "prod", "pipeline", "run", "-s", "shop").exit_code == 0
    assert "dataset in prod.config.toml" in shop.cli("--profile", "prod", "pipeline", "list").output

    monkeypatch.setenv("DLT_OPS_PROFILE", "prod")
    monkeypatch.setenv("SOURCES__SHOP__DLT_OPS__DATASET", "dev")
    shop.run()
    shop.warehouse.dataset = "dev"
    assert datasets(shop) == ["dev", "prod"]
    (listed,) = json.loads(shop.cli("pipeline", "list", "--json").output)
    assert listed["set_by"] == {
        "destination": "default_destination in config.toml",
        "dataset": "SOURCES__SHOP__DLT_OPS__DATASET",
    }

    digest = digest_of(project := Project.load(shop.root), project.source("shop"))
    monkeypatch.delenv("DLT_OPS_PROFILE")
    monkeypatch.delenv("SOURCES__SHOP__DLT_OPS__DATASET")
    for_pages = as_parsed(shop.root, digest)
    assert (for_pages.profile, for_pages.source("shop").dataset) == ("prod", "dev")


def test_a_variable_takes_the_type_of_its_key(shop):
    shop.source(checks="columns.unitPrice.max = 5")
    given = {
        "DATASET": "2026",
        "RETRIES": "3",
        "TAGS": '["a", "b"]',
        "ISOLATE_RESOURCES": "True",
        "RESOURCES__ORDERS__CURSOR": "at",
        "ASSERTIONS__ORDERS__COLUMNS__UNITPRICE__MAX": "9",
    }
    environment = {f"SOURCES__SHOP__DLT_OPS__{key}": value for key, value in given.items()}
    project = Project.load(shop.root, environment=environment | {"DLT_OPS__RULES__STALE_SOURCES": "false"})
    source = project.source("shop")
    assert (source.problems, source.dataset, project.settings.rules) == ((), "2026", {"stale_sources": False})
    assert (source.settings.retries, source.settings.tags, source.settings.isolate_resources) == (3, ["a", "b"], True)
    assert source.settings.resources["orders"].cursor == "at"
    assert source.settings.assertions == {"orders": {"columns": {"unitPrice": {"max": 9}}}}


def test_misspellings_are_named_where_they_stand(shop, monkeypatch):
    shop.source()
    shop.write(".dlt/prod.config.toml", "[sources.shop.dlt_ops]\n\nretrys = 1")
    with pytest.raises(ConfigError, match=r"no profile 'prd'.*did you mean 'prod'"):
        build_dags(shop.root, profile="prd")
    monkeypatch.setenv("SOURCES__SHOP__DLT_OPS__DATASETT", "dev")
    monkeypatch.setenv("SOURCES__SHOPP__DLT_OPS__DATASET", "dev")
    with pytest.raises(ConfigError, match=r"datasett \(from SOURCES__SHOP__DLT_OPS__DATASETT\).*mean 'dataset'"):
        shop.run()
    report = shop.cli("--profile", "prod", "pipeline", "validate").output
    assert "prod.config.toml:3" in report and "SOURCES__SHOPP__DLT_OPS__DATASET matches no source" in report


def test_each_tenant_has_its_own_dag_secrets_and_dataset(shop, run_dag, airflow_variables):
    names = [f"t{number}" for number in range(30)]
    config = f'for_each = {names}\ndataset = "shop_{{each}}"\nsecrets.token.airflow_var = "TOKEN_{{each}}"'
    shop.source(code=TENANTS, config=config)
    shop.settings(extra='[sources.shop]\nregion = "{each}-land"')
    shop.write(".dlt/prod.config.toml", '[sources.shop_t1]\nregion = "own"\ndlt_ops.dataset = "special"')
    airflow_variables({"TOKEN_t0": "tok-0", "TOKEN_t1": "tok-1"})
    dags = build_dags(shop.root, profile="prod")
    assert set(dags) == {f"dlt_shop_{name}" for name in names}
    assert run_dag(dags["dlt_shop_t0"]).success and run_dag(dags["dlt_shop_t1"]).success
    shop.warehouse.dataset = "special"
    rows = shop.query("select region, token from shop_t0.orders union all select region, token from special.orders")
    assert rows == [("t0-land", "tok-0"), ("own", "tok-1")]
    assert table_asset(shop.root, "shop_t1", "orders", profile="prod").uri == "dlt://shop_t1/special/orders"


def test_a_secret_for_all_never_stands_in_for_a_tenants_and_names_never_collide(shop, monkeypatch):
    shop.source(code=TENANTS, config='for_each = ["eu_x"]\nsecrets.token.airflow_var = "T_{each}"')
    for name, value in {
        "SOURCES__SHOP__TOKEN": "left over",
        "SOURCES__REGION": "eu",
        "AIRFLOW_VAR_T_EU_X": "its own",
    }.items():
        monkeypatch.setenv(name, value)
    shop.run(name="shop_eu_x")
    assert shop.column("token") == ["its own"]
    shop.configure(name="shop_eu", config='for_each = ["x"]')
    with pytest.raises(ConfigError, match="makes the source 'shop_eu_x'"):
        shop.run(name="shop_eu_x")


def test_tenants_of_a_module_validate_as_one_source_does(shop):
    shop.source(code=TENANTS, config='for_each = ["a", "b"]\ndataset = "shop_{each}"\nsecrets.token.airflow_var = "T"')
    report = json.loads(shop.cli("pipeline", "validate", "--json").output)
    assert {each["rule"] for each in report["findings"]} == {"pydantic_columns_required"}


def test_tenants_of_a_database_share_their_blocks_secrets_and_never_a_table(shop, monkeypatch):
    for name in ("a", "b", "other"):
        with closing(sqlite3.connect(shop.root / f"{name}.db")) as database:
            database.executescript(
                f"create table orders(id integer primary key, t); insert into orders values (1, '{name}')"
            )
    shop.write(".dlt/secrets.toml", shop.warehouse.secrets + '[sources.app]\ncredentials = "sqlite:///{each}.db"')
    block = 'uses = "dlt.sources.sql_database:sql_database"\nfor_each = ["a", "b"]'
    shop.configure(name="app", config=block)
    assert "no_table_clash" in shop.cli("pipeline", "validate").output
    shop.run(name="app_a")
    with pytest.raises(OwnershipError, match="holds rows of pipeline 'app_a_pipeline'"):
        shop.run(name="app_b")

    monkeypatch.setenv("SOURCES__APP_B__DLT_OPS__DATASET", "apart")
    monkeypatch.setenv("SOURCES__APP_B__CREDENTIALS", f"sqlite:///{shop.root}/other.db")
    assert "no_table_clash" not in shop.cli("pipeline", "validate").output
    shop.run(name="app_b")
    assert (shop.column("t"), shop.query("select t from apart.orders")) == (["a"], [("other",)])


@pytest.mark.parametrize(
    ("config", "problem"),
    [
        ('for_each = ["Acme-EU"]', "lower-case letters"),
        ('for_each = ["a", "a"]', "each once"),
        ("for_each = []", "one or more"),
        ('for_each = "a"', "should be an array"),
        ('dataset = "shop_{each}"', "has no for_each"),
    ],
)
def test_a_bad_block_is_one_misconfigured_source(shop, config, problem):
    shop.source(config=config)
    with pytest.raises(ConfigError, match=problem):
        shop.run()
