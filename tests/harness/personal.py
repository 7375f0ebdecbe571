"""For tests that look for a value wherever it may be stored."""

import hmac

from dlt.pipeline.state_sync import decompress_state

KEY = "a-key-of-the-test"
MERGE = 'primary_key="id", write_disposition="merge"'
HOLD = 'columns.v = { non_negative = true, on_failure = "quarantine" }\n'


def digest(text):
    return hmac.new(KEY.encode(), text.encode(), "sha256").hexdigest()


def everything(shop):
    """Every value of every table, and dlt's states unpacked, as one text."""
    tables = {name: shop.query(f"select * from {name}") for name in shop.warehouse.tables()}
    states = shop.column("state", "_dlt_pipeline_state") if "_dlt_pipeline_state" in tables else []
    return repr([tables, list(map(decompress_state, states))])


def succeeds(shop, *arguments):
    result = shop.cli(*arguments, "-s", "shop")
    assert result.exit_code == 0, result.output
    return result.output
