"""REST APIs on a bad day. Each kind of response is a resource of its own, so that one run tries many."""

import json
import re
import time
from datetime import UTC, datetime, timedelta
from email.utils import formatdate
from urllib.parse import urlencode

import pytest
import tomlkit

from dlt_ops_provider.errors import ConfigError, IsolatedError, SourceError
from dlt_ops_provider.project.window import Window
from tests.harness.api import Reply, api_server, in_turn

ROWS = [{"id": n} for n in range(1, 8)]
IDS = list(range(1, 8))
CURSOR = {"type": "cursor", "cursor_path": "next", "cursor_param": "after"}
OFFSET = {"type": "offset", "limit": 3}
NUMBERED = {"type": "page_number", "base_page": 1}
SINCE = {"cursor_path": "at", "initial_value": "2026-01-01T00:00:00Z", "start_param": "since"}
LOGIN = Reply(b"<html><title>Sign in</title></html>", headers={"Content-Type": "text/html"})


class Api:
    def __init__(self, shop, server):
        self.shop, self.server, self.routes, self.resources = shop, server, server.routes, {}

    def add(self, name, route, *, hints=None, **endpoint):
        """A resource, which is replaced unless `hints` say otherwise."""
        self.routes[name] = route
        hints = {"write_disposition": "replace"} if hints is None else hints
        self.resources[name] = {"name": name, **hints, "endpoint": endpoint}

    def declare(self, config="", **client):
        arguments = {"client": {"base_url": self.server.url, **client}, "resources": list(self.resources.values())}
        self.shop.settings(extra=tomlkit.dumps({"sources": {"shop": arguments}}))
        self.shop.configure(config=f'uses = "dlt.sources.rest_api:rest_api"\n{config}')

    def landed(self, table, column="id"):
        return self.shop.column(column, table)

    def refusals(self, config="", **client):
        """Run beside one resource that is well, and return each other's error."""
        self.add("well", ROWS)
        self.declare(f"isolate_resources = true\n{config}", **client)
        with pytest.raises(IsolatedError):
            self.shop.run()
        assert self.landed("well") == IDS
        return dict(self.shop.query("select resource_name, violation from _dlt_ops_checks where outcome = 'fail'"))


@pytest.fixture
def api(shop, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("RUNTIME__REQUEST_BACKOFF_FACTOR", "0")
    with api_server() as server:
        yield Api(shop, server)


def then(second, first=None):
    """A first page that leads on, and `second`."""
    return lambda asked: second if asked.query else first or {"data": ROWS[:2], "next": "b"}


def assert_refused(api, errors, expected):
    assert errors.keys() == expected.keys()
    for name, pattern in expected.items():
        assert re.search(f"resource '{name}' failed: (GET|POST) .*{pattern}", errors[name]), errors[name]
    assert not set(api.shop.warehouse.tables()) & set(expected)


def test_a_response_that_is_not_a_page_of_rows_fails_by_name(api):
    first = {
        "not_ok": ({"ok": False, "error": "token_expired", "a": 1, "b": 2, "c": 3}, "token_expired"),
        "error_list": ({"errors": [{"message": "no scope"}], "data": None}, "no scope"),
        "partial": (
            {"errors": [{"message": "timed out"}], "data": ROWS},
            r'timed out.*ignore_in_response = \["errors"',
        ),
        "timed_out": ({"timed_out": True, "hits": {"hits": ROWS}}, "timed_out"),
        "other": ({"maintenance": "until noon"}, "no list, but an object with the fields maintenance"),
        "bare_list": ([{"errorCode": "LIMIT", "message": "Too many"}], "Too many"),
        "with_id": ({"id": "unauthorized", "message": "Sign in again"}, "Sign in again"),
        "call": ({"id": 1, "result": None, "error": {"code": -28}}, "-28"),
        "in_meta": ({"meta": {"code": 429}, "data": []}, "429"),
        "message": ({"Note": "Five calls a minute"}, "Five calls"),
        "null_rows": ({"msg": "signed out", "data": None}, "signed out"),
        "text": ("Unauthorized", "single value.*Unauthorized"),
        "login": (Reply(status=302, headers={"Location": "/form"}), "redirected.*text/html.*Sign in"),
        "lines": (Reply(b'{"id": 1}\n{"id": 2}\n'), "not one JSON value"),
        "pending": (Reply({}, 202), "status 202"),
        "two_lists": ({"groups": [], "people": ROWS}, "several lists: groups, people"),
    }
    later = {
        "later_error": ({"error": {"code": "too_busy"}}, r"after=\*\*\* \(page 2\).*too_busy"),
        "later_login": (LOGIN, "login page"),
        "later_moved": ({"items": ROWS}, "nothing at 'data', but the fields items"),
        "later_object": ({"data": {"state": "busy"}}, "earlier pages had a list"),
        "later_blank": ({}, "no list of rows"),
        "later_null": ({"data": None}, "no list of rows.*stop_after_empty_page"),
    }
    api.routes["form"] = LOGIN
    for name, (reply, _) in first.items():
        api.add(name, reply)
    for name, (reply, _) in later.items():
        api.add(name, then(reply), paginator=CURSOR)
    api.add("misspelt", {"data": ROWS}, data_selector="dta[*]")
    api.add("code", then({"code": 40001, "data": []}, {"code": 0, "data": ROWS, "next": "b"}), paginator=CURSOR)
    ignore = [{"status_code": 404, "action": "ignore"}]
    api.add("ignored", then(Reply(status=404)), paginator=CURSOR, response_actions=ignore)
    api.add("linked", then({"data": None}, {"data": ROWS, "next": "?p=2"}), paginator="json_link")
    expected = {name: pattern for name, (_, pattern) in (first | later).items()}
    expected["linked"] = r'no list of rows.*ignore_in_response = \["next"'
    others = {"misspelt": "data_selector", "code": "40001", "ignored": "404.*would lose"}
    assert_refused(api, api.refusals(), expected | others)


def test_empty_results_and_rows_that_look_like_errors_are_no_failure(api):
    empty = [
        [],
        {},
        {"data": [], "errors": [], "message": "None found"},
        {"data": None},
        {"data": None, "message": "No records found"},
        {"kind": "list", "total": 0},
        Reply(status=204),
    ]
    for at, reply in enumerate(empty):
        api.add(f"found_{at}", lambda asked, reply=reply: reply)
        api.add(f"selected_{at}", lambda asked, reply=reply: reply, data_selector="data[*]", paginator=OFFSET)
    api.add("job", {"id": 1, "status": "failed", "error": "no memory", "next_try": "soon", "tags": ["a"]})
    api.add("people", {"warnings": [], "error": None, "teams": [{"id": 9}], "people": ROWS})
    api.add("groups", {"all": [{"of": ROWS[:3]}, {"of": ROWS[3:]}]}, data_selector="all[*].of")
    api.add("warned", {"errors": ["one author is gone"], "total": 9, "data": ROWS})
    api.add("left_out", {"region": "EU"}, data_selector="data")
    api.add("rates", {"eur": 1, "usd": 2}, data_selector="$")
    api.add(
        "by_id",
        then({"data": {"7": ROWS[6]}}, {"data": {row["id"]: row for row in ROWS[:6]}, "next": "b"}),
        data_selector="data.*",
        paginator=CURSOR,
    )
    api.add("text", Reply('[{"id": "Zoë"}]'.encode(), headers={"Content-Type": "text/plain"}))
    api.declare(
        'resources.warned.ignore_in_response = ["errors", "total"]\nresources.left_out.ignore_in_response = ["data"]'
    )
    assert api.shop.run().rows == 31
    assert (api.landed("rates", "usd"), api.landed("by_id")) == ([2], IDS)
    assert [api.landed(name) for name in ("job", "people", "groups", "warned", "text")] == [[1], IDS, IDS, IDS, ["Zoë"]]


def test_every_paginator_reads_each_row_once(api):
    def by_offset(size, rows=ROWS, **fields):
        return lambda asked: {"data": rows[asked["offset"] :][:size], **fields}

    def numbered(**fields):
        return lambda asked: {"data": ROWS[3 * max(asked["page"] - 1, 0) :][:3], **fields}

    def posted(asked):
        return {"data": ROWS[json.loads(asked.body)["from"] :][:2], "total": 7}

    def filtered(asked):
        return [row for row in [1, 0, 2, 0, 3, 4, 5, 6, 0, 0, 7][asked["offset"] :][:3] if row]

    def by_header(name, value):
        return lambda asked: (
            Reply(ROWS[2:], headers={name: ""}) if asked.query else Reply(ROWS[:2], headers={name: value})
        )

    endless = OFFSET | {"total_path": ""}
    api.add("capped", by_offset(2, total=7), paginator=OFFSET)
    api.add("capped_no_total", by_offset(2), paginator=endless)
    api.add("capped_body", posted, method="POST", paginator=OFFSET | {"offset_body_path": "from"})
    api.add("oversized", by_offset(5, total=7), paginator=OFFSET)
    api.add("from_one", by_offset(3, [None, *ROWS], total=7), paginator=OFFSET | {"offset": 1})
    api.add("filtered", lambda asked: [{"id": n} for n in filtered(asked)], paginator=endless)
    padded = [{"id": 0}, {"id": -1}, {"id": -2}, *ROWS]
    api.add("selected", by_offset(3, padded, total=10), paginator=OFFSET, data_selector="data[?(@.id > 0)]")
    grown = in_turn({"data": ROWS[:3], "total": 7}, {"data": ROWS[2:5], "total": 8}, {"data": ROWS[5:], "total": 8})
    api.add("grown", grown, paginator=OFFSET)
    api.add("total_of_rows", numbered(total=7), paginator=NUMBERED)
    api.add("counts_from_one", numbered(total=3), paginator="page_number")
    api.add("detected", numbered(total_pages=3))
    api.add("same_cursor", then({"data": [], "next": "b"}, {"data": ROWS, "next": "b"}), paginator=CURSOR)
    api.add("kept_cursor", then({"data": ROWS[2:], "next": "b", "has_more": False}), paginator=CURSOR)
    api.add("inclusive", then({"data": ROWS[1:]}), paginator=CURSOR)
    scroll = [{"data": rows, "next": "b"} for rows in (ROWS[:2], ROWS[2:4], ROWS[4:], [])]
    api.add("scroll", in_turn(*scroll), paginator=CURSOR)
    end = {"data": None, "next": None}
    gap = in_turn({"data": ROWS[:2], "next": "b"}, {"next": "c"}, {"data": ROWS[2:], "next": "d"}, end)
    api.add("ends_in_null", then({"data": None}, {"data": ROWS, "next": "?p=2"}), paginator="json_link")
    api.add("gap", gap, paginator=CURSOR)
    api.add("link", then({"data": ROWS[2:], "next": ""}, {"data": ROWS[:2], "next": "?p=2"}), paginator="json_link")
    api.add("header_link", by_header("Link", '<?p=2>; rel="next"'), paginator="header_link")
    api.add("header_cursor", by_header("next", "b"), paginator="header_cursor")
    api.add("stated_single", ROWS, params={"limit": 500}, paginator="single_page")
    api.add("below_own_limit", {"data": ROWS, "page": 1, "per_page": 20}, params={"size": "XL"})
    whole = list(api.resources)
    api.add("one_page", by_offset(3, total=7, has_more=True), paginator="single_page")
    api.add("at_most", by_offset(3, total=7), paginator=OFFSET | {"maximum_offset": 3})
    api.declare('resources.ends_in_null.ignore_in_response = ["next"]')
    api.shop.run()
    assert {name: api.landed(name) for name in whole} == dict.fromkeys(whole, IDS)
    assert api.landed("one_page") == api.landed("at_most") == [1, 2, 3]


def test_paging_that_repeats_or_ends_early_fails_by_name(api):
    def pages(*pairs):
        return in_turn(*({"data": [{"id": n} for n in ids], "total": total} for ids, total in pairs))

    key = {"primary_key": "id"}
    api.add("ignores_page", ROWS, paginator=NUMBERED | {"total_path": ""})
    api.add("ignores_offset", ROWS[:2], paginator=OFFSET | {"total_path": ""})
    api.add("cycle", lambda asked: {"data": [ROWS[asked["after"] % 2]], "next": asked["after"] + 1}, paginator=CURSOR)
    api.add("self_link", {"data": ROWS, "next": "/self_link"}, paginator="json_link")
    api.add("ever_empty", lambda asked: {"data": [], "next": asked["after"] + 1}, paginator=CURSOR)
    api.add("stuck", then({"data": [], "next": "b", "has_more": True}), paginator=CURSOR)
    api.add("wrong_path", {"data": ROWS, "meta": {"next_cursor": "b"}}, paginator=CURSOR)
    api.add("undetected", {"value": ROWS, "@odata.nextLink": "/more"})
    api.add("silent_full", [{"id": n} for n in range(100)])
    api.add("silent_limit", {"data": ROWS}, params={"per_page": 7})
    api.add("silent_capped", ROWS, params={"limit": 500})
    api.add("silent_in_path", ROWS, path="silent_in_path?page=1")
    api.add("silent_in_body", ROWS, method="POST", json={"variables": {"first": 500}})
    api.add("silent_own_limit", {"data": ROWS, "meta": {"pageSize": 7}})
    api.add("header_total", Reply(ROWS, headers={"X-Total-Count": 70}))
    api.add("window", pages(([1, 2, 3], 7), ([], 7)), paginator=OFFSET)
    api.add("page_lost", pages(([1, 2, 3, 4, 5], 4), ([], 4)), paginator=NUMBERED)
    api.add("deleted", pages(([1, 2, 3], 6), ([5, 6], 5)), paginator=OFFSET)
    api.add("resorted", pages(([1, 2, 3], 6), ([5, 6, 1], 6)), paginator=OFFSET, hints=key)
    api.add(
        "unsorted",
        in_turn(ROWS[:3], [*ROWS[4:6], {"id": 1, "n": 2}], []),
        paginator=OFFSET | {"total_path": ""},
        hints=key,
    )
    api.add("no_total", {"data": ROWS}, paginator=OFFSET)
    api.add("no_key", in_turn([{"n": 1}, {"n": 2}], [{"n": 2}, {"n": 3}]), paginator=OFFSET | {"total_path": ""})
    expected = dict.fromkeys(["ignores_page", "ignores_offset", "cycle", "self_link"], "same rows") | {
        "silent_full": 'got 100 rows, as a full page.*"single_page"',
        "silent_limit": "got 7 rows for a request with 'per_page'",
        "silent_capped": "got 7 rows for a request with 'limit'",
        "silent_in_path": "for a request with 'page'",
        "silent_in_body": "for a request with 'first'",
        "silent_own_limit": "got 7 rows in a response with 'pageSize'",
        "ever_empty": "50 empty pages",
        "stuck": "'has_more' says that there are more",
        "wrong_path": "next page in 'next_cursor'",
        "undetected": "next page in '@odata.nextLink'",
        "header_total": "7 different row.*'X-Total-Count' says 70",
        "window": r"offset=3&limit=3 \(page 2\).*3 different row.*'total' says 7",
        "page_lost": r"2 page\(s\), and 'total' says 4",
        "deleted": "moved between pages",
        "resorted": "moved between pages",
        "unsorted": "on two pages",
        "no_total": "total_path 'total'",
        "no_key": "primary_key",
    }
    assert_refused(api, api.refusals(), expected)
    assert len(api.server.asked) < 90


def test_limits_expired_tokens_and_dropped_connections_lose_and_repeat_nothing(api, monkeypatch):
    waits, tokens = [], []
    monkeypatch.setattr("tenacity.nap.time", type("Clock", (), {"sleep": waits.append}))
    last = {"data": ROWS[2:]}

    def token(asked):
        tokens.append(f"token-{len(tokens)}")
        return {"access_token": tokens[-1], "expires_in": 3600}

    def revokes(refusal):
        revoked = []

        def route(asked):
            if asked.query and not revoked:
                revoked.append(asked.headers["Authorization"])
            return refusal if asked.headers["Authorization"] in revoked else then(last)(asked)

        return route

    faults = {
        "limited": [Reply(status=429, headers={"Retry-After": value}) for value in ("7", "1.5")],
        "forbidden": [Reply(status=403, headers={"Retry-After": 11})],
        "busy": [Reply(status=503), Reply({}, 202)],
        "dropped": [Reply(last, cut=True), Reply(last, cut=True, has_length=False), Reply(has_length=False)],
    }
    ignore = [{"status_code": status, "action": "ignore"} for status in (401, 403)]
    for name, replies in faults.items():
        route = in_turn({"data": ROWS[:2], "next": "b"}, *replies, last)
        api.add(name, route, paginator=CURSOR, response_actions=ignore if name == "forbidden" else [])
    api.add("revoked", revokes(Reply(status=401)), paginator=CURSOR)
    api.add("revoked_ignored", revokes(Reply(status=401)), paginator=CURSOR, response_actions=ignore)
    api.add("revoked_200", revokes({"ok": False, "error": "token_expired"}), paginator=CURSOR)
    api.routes["token"] = token
    oauth = {"access_token_url": f"{api.server.url}token", "client_id": "app", "client_secret": "its-password"}
    api.declare(auth={"type": "oauth2_client_credentials", **oauth})
    api.shop.run()
    assert {name: api.landed(name) for name in api.resources} == dict.fromkeys(api.resources, IDS)
    assert sorted(filter(None, waits)) == [2, 7, 11]


def test_a_fault_that_stays_is_named_without_any_secret(api, caplog):
    def echo(asked):
        said = f"{asked.headers.get('Authorization')} {asked.headers.get('X-Api-Key')} {' '.join(asked.query.values())}"
        return Reply({"error": f"refused: {said}", "refresh_token": "secret-issued"}, 401)

    def oauth(path):
        url = api.server.url + path
        return {
            "type": "oauth2_client_credentials",
            "access_token_url": url,
            "client_id": "a",
            "client_secret": "secret-c",
        }

    api.routes["token"], api.routes["tokenless"] = {"access_token": "secret-obtained"}, {"error": "no"}
    api.routes["closed"] = lambda asked: Reply(asked.body, 400)
    api.add("bearer", echo, auth={"type": "bearer", "token": "secret-bearer"})
    api.add("basic", echo, auth={"type": "http_basic", "username": "me", "password": "secret-basic"})
    api.add("in_query", echo, auth={"type": "api_key", "name": "k", "api_key": "secret-query", "location": "query"})
    api.add("by_hand", echo, params={"apikey": "secret-param"}, headers={"X-Api-Key": "secret-header"})
    api.add("oauth", echo, auth=oauth("token"))
    expected = dict.fromkeys(api.resources, "status 401: .*refused.*client.auth")
    api.add("no_token", ROWS, auth=oauth("tokenless"))
    api.add("token_refused", ROWS, auth=oauth("closed"))
    api.add("signed", then(Reply(ROWS, cut=True), {"data": ROWS, "next": "/signed?s=secret-link"}))
    api.add("cut", Reply(ROWS, cut=True, has_length=False))
    api.add("quota", Reply(status=429, headers={"Retry-After": formatdate(time.time() + 7200, usegmt=True)}))
    errors = api.refusals()
    expected |= {"no_token": "gave none", "token_refused": "token got status 400", "signed": "no whole response"}
    assert_refused(api, errors, expected | {"cut": "breaks off", "quota": r"wait 7,\d+ s.*request_max_retry_delay"})
    assert not re.search("secret-|bWU6", f"{errors} {api.shop.runs('error_summary')} {caplog.text}")


def order(number, day, amount=1, lines=1):
    return {"id": number, "at": f"2026-01-0{day}T12:00:00Z", "amount": amount, "lines": [{"n": day}] * lines}


def since(rows):
    def route(asked):
        found = [row for row in rows if asked.query["since"] <= row["at"] < asked.query.get("until", "9")]
        return {"data": found[asked["offset"] :][:2], "total": len(found)}

    return route


def test_a_key_and_a_cursor_merge_through_a_window_a_replay_and_a_failed_run(api, shop):
    rows = [order(1, 1), order(2, 2), order(3, 3, amount=-1), order(4, 4)]
    api.add(
        "orders", since(rows), hints={"primary_key": "id"}, paginator=OFFSET, incremental=SINCE | {"end_param": "until"}
    )
    api.add("notes", None, hints={"primary_key": "id"}, path="orders/{resources.orders.id}/notes")
    api.routes["orders/*"] = lambda asked: [{"id": int(asked.path.split("/")[1])}]
    api.declare('assertions.orders.columns.amount = { positive = true, on_failure = "quarantine" }')
    result = shop.cli("pipeline", "validate", "--strict")
    assert (result.exit_code, api.server.asked) == (0, []), result.output
    shop.run(window=Window(start=datetime(2026, 1, 2, tzinfo=UTC), end=datetime(2026, 1, 4, tzinfo=UTC)))
    assert (shop.column(), api.landed("notes"), [row["id"] for row, _ in shop.rejected()]) == ([2], [2], [3])
    shop.run()
    rows[:2] = [order(1, 5, amount=5), order(2, 6, amount=6)]
    api.routes["orders"] = lambda asked: {"error": "too_busy"} if asked["offset"] else since(rows)(asked)
    api.declare()
    with pytest.raises(SourceError, match="too_busy"):
        shop.run()
    assert shop.column("amount") == [1, 1, 1]
    assert shop.cli("quarantine", "replay", "-s", "shop").exit_code == 0
    api.routes["orders"] = since(rows)
    shop.run()
    assert shop.query("select id, amount from orders order by 1") == [(1, 5), (2, 6), (3, -1), (4, 1)]
    assert (api.landed("notes"), api.landed("orders__lines", "n")) == ([1, 2, 3, 4], [3, 4, 5, 6])


def test_a_row_that_changes_behind_the_page_being_read_comes_with_the_next_run(api, shop):
    rows = [order(n, 1) for n in (1, 2, 3)]

    def route(asked):
        if len(api.server.asked) == 2:
            for row, seconds in ((rows[0], 1), (rows[2], 2)):
                row.update(amount=2, at=f"{datetime.now(UTC) + timedelta(seconds=seconds):%Y-%m-%dT%H:%M:%SZ}")
        return since(rows)(asked)

    api.add("orders", route, hints={"primary_key": "id"}, paginator=OFFSET, incremental=SINCE)
    api.declare()
    shop.run()
    shop.run()
    assert shop.query("select id, amount from orders order by 1") == [(1, 2), (2, 1), (3, 2)]


def test_a_table_that_was_appended_goes_on_until_a_full_refresh(api, shop, caplog):
    rows = [order(1, 1, lines=2), order(2, 1)]
    api.add("orders", since(rows), hints={"primary_key": "id"}, paginator=OFFSET, incremental=SINCE)
    api.declare('resources.orders.write_disposition = "append"')
    shop.run()
    api.declare()
    rows[0] = order(1, 2)
    shop.run()
    assert shop.column() == [1, 1, 2]
    assert "pipeline run -s shop -r orders --full-refresh" in caplog.text
    assert shop.cli("pipeline", "run", "-s", "shop", "-r", "orders", "--full-refresh", "-y").exit_code == 0
    assert (shop.column(), api.landed("orders__lines", "n")) == ([1, 2], [1, 2])
    rows[1] = order(2, 3)
    shop.run()
    assert (shop.column(), api.landed("orders__lines", "n")) == ([1, 2], [2, 3])


def test_dependent_resources_page_and_fail_like_any_other(api, shop):
    parents = [{"id": "A#1", "at": "2026-01-02T00:00:00Z"}, {"id": "B?2", "at": "2026-01-02T00:00:00Z"}, {"id": "C"}]
    lines = {"A#1": [order(n, 5) for n in (1, 2, 3)], "B?2": [], "C": [order(n, 2) for n in (1, 2, 3)]}
    api.add("orders", lambda asked: {"data": parents[asked["offset"] :][:2], "total": 3})
    api.routes["orders/*"] = lambda asked: since(lines[asked.path.split("/")[1]])(asked)
    hints = {"primary_key": ["_orders_id", "id"], "include_from_parent": ["id"]}
    path = "orders/{resources.orders.id}/items"
    api.add("items", None, hints=hints, path=path, incremental=SINCE)
    api.declare(paginator=OFFSET)
    shop.run()
    expected = [(parent, n) for parent in ("A#1", "C") for n in (1, 2, 3)]
    assert shop.query("select _orders_id, id from items order by all") == expected

    api.routes["orders/*"] = lambda asked: {"error": "too_busy"} if "C" in asked.path else {"data": [], "total": 0}
    with pytest.raises(SourceError, match=r"'items' failed: GET orders/C/items\?since=2026-01-05.*too_busy"):
        shop.run()
    api.declare('sensitive_columns = ["id"]', paginator=OFFSET)
    with pytest.raises(SourceError, match=r"orders/\{resources.orders.id\}/items\?since=\*\*\*.*of success\. "):
        shop.run()

    api.routes["orders/*"] = {"data": ROWS, "has_more": True}
    api.add("items", None, path="orders/{resources.orders.id}")
    api.declare(paginator=OFFSET)
    with pytest.raises(SourceError, match=r"'has_more' says that there are more.*endpoint\.paginator"):
        shop.run()
    assert shop.query("select _orders_id, id from items order by all") == expected

    api.add("items", None, hints=hints, path=path, incremental=SINCE, params={"from": "{incremental.last_value}"})
    api.declare()
    with pytest.raises(ConfigError, match=r"use \{incremental.start_value\}"):
        shop.run()
    del api.resources["items"]
    api.add("orders", None, hints={"primary_key": "id"}, incremental=SINCE)
    api.add("notes", None, hints={}, path=path)
    api.declare()
    with pytest.raises(ConfigError, match="'notes' has no key, so whenever a parent row changes"):
        shop.run()


def test_a_module_that_calls_rest_api_is_checked_too(api, shop):
    code = f"""
        from dlt.sources.rest_api import rest_api_resources

        @dlt.source(name="shop")
        def shop_source():
            lines = {{"name": "lines", "parallelized": True, "endpoint": "orders/{{resources.orders.id}}/lines"}}
            return rest_api_resources({{
                "client": {{"base_url": "{api.server.url}", "paginator": {OFFSET}}},
                "resource_defaults": {{"write_disposition": "replace"}},
                "resources": ["orders", lines],
            }})
    """
    shop.source(code=code)
    api.routes["orders"] = api.routes["orders/*"] = lambda asked: {"data": ROWS[asked["offset"] : 3][:2], "total": 3}
    shop.run()
    api.routes["orders/2/lines"] = LOGIN
    with pytest.raises(SourceError, match=r"'lines' failed: GET orders/2/lines.*login page"):
        shop.run()
    assert (shop.column(), api.landed("lines")) == ([1, 2, 3], [1, 1, 1, 2, 2, 2, 3, 3, 3])


def test_credentials_stay_at_the_origins_that_the_config_names(api):
    def redirect(url, status=302):
        return lambda asked: Reply(status=status, headers={"Location": f"{url}?{urlencode(asked.query)}&sig=signed"})

    header = {"type": "api_key", "name": "X-Key", "api_key": "secret-header"}
    query = {"type": "api_key", "name": "k", "api_key": "secret-query", "location": "query"}
    oauth = {"type": "oauth2_client_credentials", "client_id": "a", "client_secret": "secret-client"}
    with api_server() as other:
        other.routes |= {"rows": ROWS, "closed": Reply(status=401), "named": ROWS}
        rows = f"{other.url}rows"
        api.routes["token"] = redirect(rows, 307)
        api.routes["here"] = lambda asked: ROWS if asked.headers["X-Key"] else []
        api.add("moved", redirect("/here"), auth=header)
        api.add("header", redirect(rows), auth=header, headers={"X-Tenant": "secret-tenant"})
        api.add("query", redirect(rows), auth=query, params={"apikey": "secret-param"})
        api.add("public", {"data": ROWS[:2], "next": f"{other.url}rest"})
        other.routes["rest"] = {"data": ROWS[2:]}
        api.add("exports", [{"id": 1, "url": rows}])
        api.add("export", None, path="{resources.exports.url}", auth=header, params={"apikey": "secret-param"})
        api.add("named", None, path=f"{other.url}named", auth=header)
        api.add("link", {"data": ROWS, "next": rows}, auth=header)
        api.add("closed", redirect(f"{other.url}closed"), auth=header)
        api.add("body", redirect(rows, 307), method="POST", json={"token": "secret-body"})
        api.add("oauth", ROWS, auth={**oauth, "access_token_url": f"{api.server.url}token"})
        errors = api.refusals()
    assert errors.keys() == {"link", "closed", "body", "oauth"}
    assert all(other.url.rstrip("/") in error for error in errors.values())
    for name in ("moved", "header", "query", "public", "export", "named"):
        assert api.landed(name) == IDS
    assert [each.path for each in other.asked if "secret-" in f"{each.query} {each.headers} {each.body}"] == ["named"]
    assert {"sig": "signed"} in [each.query for each in other.asked]


def test_the_shapes_of_well_known_apis_are_read_whole_or_refused(api):
    def zendesk(asked):
        start = asked["start"]
        link = f"/zendesk?start={min(start + 3, 6)}"
        return {"tickets": ROWS[start : start + 4], "end_of_stream": start >= 3, "next_page": link}

    jobs = [{"job": n, "status": "failed"} for n in (1, 2, 3)]
    api.add("jobs", then(jobs[2:], Reply(jobs[:2], headers={"Link": '</jobs?page=2>; rel="next"'})))
    api.add("zendesk", zendesk, paginator={"type": "json_link", "next_url_path": "next_page"})
    api.add("cloudflare", {"success": True, "errors": [], "messages": [], "result": ROWS})
    api.add("stream", {"tickets": ROWS, "end_of_stream": False, "after_url": "/stream?cursor=b"})
    api.add("airtable", {"records": ROWS, "offset": "itr1/rec7"})
    api.add("wordpress", Reply(ROWS, headers={"X-WP-Total": 20}))
    assert_refused(api, api.refusals(), {"stream": "end_of_stream", "airtable": "offset", "wordpress": "says 20"})
    assert api.landed("zendesk") == api.landed("cloudflare") == IDS
    assert api.landed("jobs", "job") == [1, 2, 3]
