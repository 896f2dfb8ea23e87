from xdeepfm.pipelines.artifacts.run import read_trial_rows as read
from xdeepfm.pipelines.artifacts.run import remove_other_trial_rows as remove_others
from xdeepfm.pipelines.artifacts.run import write_trial_rows as write

__all__ = ["read", "remove_others", "write"]
