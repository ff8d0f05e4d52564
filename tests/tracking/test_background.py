"""The sending process before any run has begun."""

import sys

import pytest


@pytest.mark.slow
def test_warming_up_loads_the_sql_layer_and_leaves_no_file(shell):
    script = (
        "import sys; from ddp_suite.tracking.store import warm_up_sqlite\n"
        "layer = 'mlflow.store.tracking.sqlalchemy_store'\n"
        "assert layer not in sys.modules; warm_up_sqlite(); assert layer in sys.modules"
    )
    (folder := shell.folder / "empty").mkdir()
    shell.spawn(sys.executable, "-c", script, cwd=folder).wait()
    assert not list(folder.iterdir())
