"""Retrains on a schedule: checks a day, plans its run, gates the candidate, and keeps versions."""
