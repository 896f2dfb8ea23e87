"""The columns that a request log adds to the raw rows that a server has scored."""

from xdeepfm.configs.tasks import PROBABILITY, SCORE

PREFIX = "served_"
REQUEST, ROW, RANK = "served_request", "served_row", "served_rank"
TIME, VERSION = "served_at", "served_version"


def column_for(prediction: str) -> str:
    """Names the column of the probability, of a blend's score, or of another task."""
    return PREFIX + (prediction if prediction in (PROBABILITY, SCORE) else f"task_{prediction}")
