"""Scheduled retraining: checking a day, planning its run, the gate, and versions."""
