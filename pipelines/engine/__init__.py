"""Runs Arrow functions as map, shuffle and collect steps, on Spark or in this process."""
