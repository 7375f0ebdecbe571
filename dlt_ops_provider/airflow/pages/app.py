"""The routes, and who may use them. A plugin's app has no authentication but what it asks for."""

import asyncio
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Annotated, Literal

from airflow.api_fastapi.app import API_ROOT_PATH, get_auth_manager
from airflow.api_fastapi.core_api.security import GetUserDep, get_user, requires_access_dag
from airflow.configuration import conf
from fastapi import APIRouter, Depends, FastAPI, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, HTMLResponse
from starlette.exceptions import HTTPException

from dlt_ops_provider.airflow.pages import catalog
from dlt_ops_provider.airflow.pages.markup import Links
from dlt_ops_provider.airflow.pages.queries import Wanted
from dlt_ops_provider.airflow.pages.reader import Reader
from dlt_ops_provider.airflow.pages.views import Pipeline, Views
from dlt_ops_provider.store.quarantine import RowState, Selection

_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'self'",
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
}
_NO_PAGE = "There is no page at this address."
_REFUSALS = {401: "Log in to Airflow to see this page.", 403: "You may not read this DAG."}
# Tasks reach the API server through the same 40 threads, so destinations that hang must not take them all.
_reads = asyncio.Semaphore(12)

app, pages = FastAPI(openapi_url=None), APIRouter(dependencies=[Depends(get_user)])
views = Views(Links(API_ROOT_PATH), Reader(conf.getfloat("dlt_ops", "page_timeout", fallback=10)))


async def _turn() -> AsyncIterator[None]:
    async with _reads:
        yield


_ONE_DAG = [Depends(requires_access_dag("GET")), Depends(_turn)]
PageNumber = Annotated[int, Query(ge=1, le=1_000_000)]


@pages.get("/")
def overview(user: GetUserDep) -> HTMLResponse:
    readable, dags = get_auth_manager().get_authorized_dag_ids(user=user), catalog.tasks_by_dag()
    failing = {name for name, run in catalog.latest_runs().items() if run.has_failed}
    return _html(views.overview([each for name in dags if name in readable for each in dags[name].pipelines], failing))


@pages.get("/validation")
def validation(user: GetUserDep) -> HTMLResponse:
    return _html(views.validation(list(catalog.validations(get_auth_manager().get_authorized_dag_ids(user=user)))))


@pages.get("/dags/{dag_id}/line", dependencies=_ONE_DAG)
def line(dag_id: str, task: str = "") -> HTMLResponse:
    return _html(views.line(_pipelines(dag_id, task)[0], catalog.latest_runs(dag_id).get(dag_id)))


@pages.get("/dags/{dag_id}", dependencies=_ONE_DAG)
def detail(
    request: Request,
    dag_id: str,
    task: str = "",
    run: str = "",
    dag_run: str = "",
    resource: str = "",
    check: str = "",
    q: str = "",
    row: str = "",
    state: Literal["", "open", "replayed", "superseded", "discarded"] = "",
    runs_page: PageNumber = 1,
    rows_page: PageNumber = 1,
) -> HTMLResponse:
    rows = Selection(
        resource=resource or None,
        check=check or None,
        state=RowState(state) if state else None,
        row_key=row or None,
        text=q.strip() or None,
    )
    wanted = Wanted(run or None, (dag_id, dag_run) if dag_run else None, runs_page, rows_page, rows)
    return _html(views.detail(*_pipelines(dag_id, task), wanted, request.query_params))


app.include_router(pages)


@app.get("/static/{name}")
def static(name: Literal["pages.css", "pages.js"]) -> FileResponse:
    """Without a login, so that the page which asks for one has its style."""
    return FileResponse(Path(__file__).with_name("static") / name, headers={"Cache-Control": "no-cache"})


@app.exception_handler(HTTPException)
def refused(request: Request, error: HTTPException) -> HTMLResponse:
    """Airflow answers an expired token with 401, and one that it cannot read with 403."""
    needs_login = error.status_code == 401 or (error.status_code == 403 and "token" in error.detail.lower())
    text = _REFUSALS.get(401 if needs_login else error.status_code, error.detail.replace("Not Found", _NO_PAGE))
    return _html(views.message(text, needs_login=needs_login), error.status_code)


@app.exception_handler(RequestValidationError)
def malformed(request: Request, error: RequestValidationError) -> HTMLResponse:
    return _html(views.message(_NO_PAGE), 400)


def _pipelines(dag_id: str, task_id: str) -> tuple[Pipeline, list[Pipeline]]:
    """The DAG's pipeline with that preflight task, or else its first; and all of the DAG's pipelines."""
    tasks = catalog.tasks_by_dag(dag_id).get(dag_id)
    if not (tasks and tasks.pipelines):
        raise HTTPException(404, "This DAG runs no dlt-ops source.")
    return next((each for each in tasks.pipelines if each.task_id == task_id), tasks.pipelines[0]), tasks.pipelines


def _html(text: str, status: int = 200) -> HTMLResponse:
    return HTMLResponse(text, status, _HEADERS)
