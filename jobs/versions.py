"""Lists the promoted versions, and the days that were refused."""

import argparse
import json

from xdeepfm.pipelines.artifacts.versions import REFUSED, ROLLED_BACK, Registry
from xdeepfm.pipelines.retraining import status
from xdeepfm.pipelines.storage import Json

DAYS_SHOWN = 14


def run(arguments: argparse.Namespace) -> None:
    found = status.summary(Registry(arguments.output))
    if not (found["versions"] or found["days"] or found["last_run"]):
        raise status.no_versions(arguments.output)
    if arguments.json:
        print(json.dumps(found, indent=2))
    elif arguments.prometheus:
        print(status.prometheus(found), end="")
    else:
        _print_table(found)


def _print_table(found: Json) -> None:
    print(f"  {'version':<19}{'start':<7}{'AUC':<8}{'logloss':<9}parent")
    for version in found["versions"]:
        metrics = version["candidate"]
        print(
            f"{'*' if version['is_current'] else ' '} {version['name']:<19}{version['start']:<7}"
            f"{metrics['auc']:<8.4f}{metrics['logloss']:<9.4f}{version['parent'] or '-'}"
        )
    for day in found["days"][-DAYS_SHOWN:]:
        if day["outcome"] == REFUSED:
            print(f"{day['date']} was refused: {'; '.join(day['causes'])}")
        elif day["outcome"] == ROLLED_BACK:
            print(f"{day['date']} was rolled back.")
    if (last := found["last_run"]) and last["outcome"] in (status.LATE, status.FAILED):
        print(f"The last run, of {last['date']}, did not finish: {last['message']}")
