"""A project that git-sync or a Git bundle delivers, in a new folder for each commit."""

import shutil
from contextlib import closing

import pytest
from airflow.serialization.serialized_objects import DagSerialization

from dlt_ops_provider import build_dags
from dlt_ops_provider.airflow.pages.catalog import tasks_in
from dlt_ops_provider.airflow.pages.markup import Links
from dlt_ops_provider.airflow.pages.queries import Wanted
from dlt_ops_provider.airflow.pages.reader import Reader
from dlt_ops_provider.airflow.pages.views import Views
from dlt_ops_provider.testing.projects import cli

pytestmark = pytest.mark.slow


def git_sync(project, home, commit):
    shutil.rmtree(home, ignore_errors=True)
    shutil.copytree(project, home / ".worktrees" / commit / "ingest")
    (home / "repo").symlink_to(f".worktrees/{commit}")
    return (home / "repo/ingest").resolve(), home / "repo/ingest"


def git_bundle(project, home, commit):
    shutil.rmtree(home, ignore_errors=True)
    return [shutil.copytree(project, home / folder / "ingest") for folder in ("tracking_repo", f"versions/{commit}")]


@pytest.mark.parametrize(("deliver", "lake"), [(git_sync, None), (git_bundle, None), (git_sync, "lake")])
def test_commits_share_one_dag_and_one_dataset_and_the_pages_need_no_copy(shop, tmp_path, deliver, lake):
    if lake:
        shop.warehouse.destination = "filesystem"
        shop.settings(extra=f'[destination.filesystem]\nbucket_url = "{lake}"')
    checks = 'columns.id = { positive = true, on_failure = "quarantine" }'
    shop.source(arguments="c=dlt.sources.incremental('id')", checks=checks, config='sensitive_columns = ["pin"]')
    shop.write(".dlt/secrets.toml", "")
    shop.feed({"id": 1, "pin": "a"}, {"id": -1, "pin": "4711"})
    dags, outputs = [], []
    for commit in ("a" * 40, "b" * 40):
        parsed, run = deliver(shop.root, tmp_path / "git", commit)
        dags.append(DagSerialization.to_dict(build_dags(parsed)["dlt_shop"]))
        outputs.append(cli("--root", run, "pipeline", "run", "-s", "shop", "-y").output)
    assert dags[0] == dags[1]
    assert ("✓ 1 row(s) loaded" in outputs[0], "✓ 0 row(s) loaded" in outputs[1]) == (True, True)

    shutil.rmtree(tmp_path / "git")
    with closing(Reader(60)) as reader:
        page = Views(Links("/"), reader).detail(tasks_in(dags[1]).pipelines[0], [], Wanted(), {})
    assert ("1 to 1 of 1" in page, "4711" in page) == (True, False)


def test_the_dag_carries_no_secret_of_the_config(shop):
    shop.source(config='destination = "postgres"')
    shop.settings(extra='[destination.postgres.credentials]\nhost = "db"\npassword = "misplaced"')
    carried = build_dags(shop.root)["dlt_shop"].get_task("preflight").doc_json
    assert ('"host": "db"' in carried, "misplaced" in carried) == (True, False)
