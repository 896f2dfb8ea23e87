# ruff: noqa
from xdeepfm.pipelines.sources.tables import run_query as applied, explaining_errors as naming_cause
from xdeepfm.pipelines.sources.sql.syntax import identifiers as identifiers
