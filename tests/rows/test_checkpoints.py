"""Progress counts only once its rows have landed."""

import pyarrow as pa
import pytest

from dlt_ops_provider.errors import AssertionFailedError, ConfigError, PartialLoadError, SourceError

SOURCE = """
    from dlt_ops_provider import with_checkpoints

    @dlt.resource(name="orders", {hints})
    @with_checkpoints("at", frequency=2)
    def orders({arguments}):
        {body}

    @dlt.source(name="shop")
    def shop_source():
        return orders
"""
DOWN = ConnectionError("the API is down")


def checkpointed(shop, hints="", cursor="", arguments=None, body="yield from fed()", **config):
    arguments = f'cursor=dlt.sources.incremental("at"{cursor})' if arguments is None else arguments
    shop.source(code=SOURCE.format(hints=hints, arguments=arguments, body=body), **config)


def pages(count):
    """Pages of four rows, with ties of three that straddle them."""
    return [[{"id": id, "at": id // 3} for id in range(start, start + 4)] for start in range(0, count * 4, 4)]


@pytest.mark.parametrize(
    ("hints", "form"),
    [("", list), ("parallelized=True", list), ("", pa.Table.from_pylist)],
    ids=["list", "thread", "arrow"],
)
def test_the_pages_up_to_the_last_checkpoint_land_and_the_next_run_carries_on(shop, hints, form):
    checkpointed(shop, hints)
    with pytest.raises(PartialLoadError):
        shop.run(*map(form, pages(5)), DOWN)
    assert shop.column() == list(range(16))
    shop.run(*map(form, pages(10)))
    assert shop.column() == list(range(40))
    assert shop.runs("status, records_loaded") == [("failed", 16), ("completed", 24)]
    summary = shop.runs("error_summary")[0]
    assert "checkpoint of 4 page(s)" in summary
    assert "the API is down; 16 row(s) were saved" in summary


def test_an_open_cursor_saves_only_where_no_tie_is_split(shop):
    checkpointed(shop, cursor=', range_start="open"')
    with pytest.raises(PartialLoadError):
        shop.run(*pages(5), DOWN)
    assert shop.column() == list(range(12))
    shop.run(*pages(10))
    assert shop.column() == list(range(40))


def test_saved_pages_are_gated(shop):
    checkpointed(shop, checks="max_rows_per_load = 3")
    with pytest.raises(AssertionFailedError):
        shop.run(*pages(3), DOWN)
    assert shop.column() == []


def test_a_source_that_pages_by_last_value_sees_its_progress(shop):
    body = 'while cursor.last_value < 5: yield [{"id": cursor.last_value + 1, "at": cursor.last_value + 1}]'
    checkpointed(shop, cursor=", 0", body=body)
    shop.run()
    assert shop.column() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("hints", "items", "why"),
    [
        ("", [*pages(3), pages(1)[0]], "not in order of 'at'"),
        ('write_disposition="replace"', pages(4), "is a replace resource"),
        ("", pages(1), "the first one had not been reached"),
    ],
)
def test_what_cannot_be_saved_says_why(shop, hints, items, why):
    checkpointed(shop, hints)
    with pytest.raises(SourceError, match=f"the API is down; no checkpoint was saved: .*{why}"):
        shop.run(*items, DOWN)
    assert shop.column() == []


def test_checkpoints_need_a_cursor(shop):
    checkpointed(shop, arguments="")
    with pytest.raises(ConfigError, match=r"needs a resource.*with dlt.sources.incremental\('at'\)"):
        shop.run(*pages(1))


def test_a_page_that_is_filled_again_and_the_resources_own_state_follow_the_checkpoint(shop):
    body = """done, page = dlt.current.resource_state().setdefault("done", []), []
        for number, rows in enumerate(fed()):
            if number not in done:
                page[:] = rows
                yield page
                done.append(number)"""
    checkpointed(shop, body=body)
    with pytest.raises(PartialLoadError):
        shop.run(*pages(5), DOWN)
    shop.run(*pages(10))
    assert shop.column() == list(range(40))

    checkpointed(shop, body=body.replace("resource_state", "source_state"))
    with pytest.raises(SourceError, match="the source's state has changed"):
        shop.run(*pages(13), DOWN)
