"""Renders the HTML pages: a run's report.html, and retraining's status.html."""
