"""Joins and aggregates, which together are called lookups.

`offline.py` updates the stored lookups from a log and adds their columns to it, on either engine.
`online.py` adds the same columns to the rows that are scored, and needs no engine. Both get their
values from `joins.py` and `aggregates.py`.
"""
