"""The `core` validators plugin. A rule's id is its function's name."""

from dlt_ops_provider.rules import assertions, cursors, imports, layout, references, schemas, staleness, tables
from dlt_ops_provider.rules.spec import RuleSpec


def rules() -> list[RuleSpec]:
    """The rules that hold for any destination and any scheduler."""
    static = (
        imports.import_safety,
        layout.config_section_required,
        layout.schedule_required,
        layout.explicit_source_name,
        layout.module_name_matches_section,
        layout.orphan_config_sections,
        layout.explicit_resource_name_multi_source,
        tables.no_table_clash,
        references.secret_backend_registered,
        references.secret_fills_argument,
        references.alert_sink_registered,
        references.destination_capability,
        staleness.stale_sources,
        imports.assertion_predicate_resolvable,
    )
    live = (
        layout.no_resource_overlap,
        schemas.json_hints_for_dict_fields,
        schemas.pydantic_columns_required,
        schemas.pydantic_model_forbids_extra,
        schemas.schema_contract_declared,
        cursors.cursor_not_load_timestamp,
        cursors.incremental_cursor_required,
        assertions.assertion_config_valid,
        assertions.assertion_columns_exist,
    )
    off = (cursors.incremental_cursor_required,)
    in_code = (
        imports.import_safety,
        schemas.json_hints_for_dict_fields,
        schemas.pydantic_columns_required,
        schemas.pydantic_model_forbids_extra,
        schemas.schema_contract_declared,
    )
    return [
        RuleSpec(
            check.__name__, check, default_on=check not in off, needs_import=check in live, edits_code=check in in_code
        )
        for check in (*static, *live)
    ]
