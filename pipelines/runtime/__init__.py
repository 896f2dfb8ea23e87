"""The process that a job runs in: its memory, its logs and its optional packages."""
