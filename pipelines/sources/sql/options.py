"""The settings under which a query runs, so that it means the same on any Spark."""

from collections.abc import Mapping

# Spark 3.5 and 4 differ in the first three. The others often differ from cluster to cluster.
OPTIONS = {
    "spark.sql.ansi.enabled": "true",
    "spark.sql.legacy.ctePrecedencePolicy": "CORRECTED",
    "spark.sql.legacy.timeParserPolicy": "CORRECTED",
    "spark.sql.ansi.doubleQuotedIdentifiers": "false",
    "spark.sql.caseSensitive": "false",
    "spark.sql.parser.escapedStringLiterals": "false",
    "spark.sql.session.timeZone": "UTC",
    "spark.sql.timestampType": "TIMESTAMP_LTZ",
    "spark.sql.variable.substitute": "false",
}


def overridden_options(conf: Mapping[str, str]) -> dict[str, str]:
    """Returns those of these settings to which `spark.conf` gives a value of its own."""
    return {key: value for key, value in conf.items() if key in OPTIONS}
