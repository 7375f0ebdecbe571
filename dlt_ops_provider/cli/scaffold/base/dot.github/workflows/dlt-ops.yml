name: dlt-ops

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    env:
      AIRFLOW__CORE__DAGS_FOLDER: ${{ github.workspace }}
      AIRFLOW__CORE__LOAD_EXAMPLES: "false"
      RUNTIME__DLTHUB_TELEMETRY: "false"
      # `airflow dags test` really runs each source. Give it test credentials, and a test destination:
      # AIRFLOW_VAR_SHOP_TOKEN: ${{ secrets.SHOP_TOKEN }}
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 2 # a pull request is checked out as a merge, whose first parent is the base branch
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install
        run: pip install -r requirements.txt
      - name: Validate
        run: dlt-ops pipeline validate --strict
      - name: Test
        run: if [ -d tests ]; then pip install pytest && pytest tests; fi
      - name: Refuse breaking changes
        if: github.event_name == 'pull_request'
        run: dlt-ops contract diff --base HEAD^1
      - name: Run each DAG
        run: |
          airflow db migrate
          sources=$(dlt-ops pipeline list --json | python -c 'import json, sys; print(*(s["name"] for s in json.load(sys.stdin)))')
          for source in $sources; do
            airflow dags test "dlt_$source"
          done
