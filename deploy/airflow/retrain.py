"""Two DAGs: retraining (check, spark-submit, torchrun, gate), and the refresh of the lookups.

Set XDEEPFM_CONFIG in the workers' environment, with xdeepfm's programs on their PATH. SPARK_OPTIONS
is optional. Training runs on the worker, with the config's train.nproc ranks, unless
TORCHRUN_OPTIONS joins it to other nodes. Relative paths start at XDEEPFM_HOME, or else the home.

Each run takes the last period that had ended by its own date, or by its trigger if it has no date.
Leave xdeepfm_refresh paused if the config has no joins or aggregates.
"""

from datetime import UTC, datetime, timedelta

from airflow.providers.standard.operators.bash import BashOperator
from airflow.sdk import DAG, chain

# To run hourly, set `retrain.period: 1h` in the config, and use the second line.
PERIOD_HOURS, SCHEDULE, RETRY_MINUTES, WAITS = 24, "0 3 * * *", 30, 40
# PERIOD_HOURS, SCHEDULE, RETRY_MINUTES, WAITS = 1, "10 * * * *", 5, 6
REFRESH_SCHEDULE = "*/10 * * * *"  # as often as the config's data.refresh

START = datetime(2026, 1, 1, tzinfo=UTC)
# Airflow would start each stage in a temporary folder, and delete that afterwards.
AT_HOME = 'cd "${XDEEPFM_HOME:-$HOME}"'
# To stop a task, Airflow sends the command SIGTERM, and closes its output five seconds later,
# whatever killed_task_cleanup_time says. `tee -p` goes on reading, so the ranks finish their save.
OUTLIVE_TASK = "exec > >(trap '' TERM; exec tee -p /dev/null) 2>&1"
ARGUMENTS = '"$XDEEPFM_CONFIG" --date "$PERIOD"'
JOB = "$(python -c 'import xdeepfm.jobs.retrain as job; print(job.__file__)')"
# There is a rank for each GPU. With no GPU, give --nproc-per-node in TORCHRUN_OPTIONS.
TORCHRUN = "python -m xdeepfm.jobs.torchrun --nproc-per-node=gpu $TORCHRUN_OPTIONS"
LAUNCHERS = {
    "check": "xdeepfm retrain",
    "preprocess": f'spark-submit $SPARK_OPTIONS "{JOB}"',
    # torchrun's store listens on every interface, so one machine trains without it.
    "train": '$([ -z "$TORCHRUN_OPTIONS" ] && echo xdeepfm retrain'
    f" || echo {TORCHRUN} -m xdeepfm.jobs.retrain)",
    "gate": "xdeepfm retrain",
}


def last_period(due: datetime) -> str:
    """Names the last period that had ended by a time."""
    start = due.astimezone(UTC) - timedelta(hours=PERIOD_HOURS)
    hour = start.hour - start.hour % PERIOD_HOURS
    return f"{start:%Y-%m-%d}" if PERIOD_HOURS == 24 else f"{start:%Y-%m-%d}T{hour:02}"


with DAG(
    "xdeepfm_retrain",
    schedule=SCHEDULE,
    start_date=START,
    catchup=False,  # the next run learns the rows of any period that was passed over
    max_active_runs=1,
    dagrun_timeout=timedelta(hours=47),
    default_args={"retry_delay": timedelta(minutes=RETRY_MINUTES)},
    user_defined_macros={"last_period": last_period},
) as dag:
    chain(
        *(
            BashOperator(
                task_id=stage,
                bash_command=(
                    f"{OUTLIVE_TASK}; {AT_HOME} && exec {launcher} {ARGUMENTS} --stage {stage}"
                ),
                env={"PERIOD": "{{ last_period(dag_run.logical_date or dag_run.run_after) }}"},
                append_env=True,
                # Late data (status 2) is waited for. Any stage continues where it stopped.
                retries=WAITS if stage == "check" else 5,
                skip_on_exit_code=3,  # a refusal is final, and the current model stays
            )
            for stage, launcher in LAUNCHERS.items()
        )
    )

with DAG(
    "xdeepfm_refresh",
    schedule=REFRESH_SCHEDULE,
    start_date=START,
    catchup=False,
    max_active_runs=1,
) as refresh_dag:
    # It needs no retries, since the next refresh counts whatever this one did not.
    BashOperator(
        task_id="refresh", bash_command=f'{AT_HOME} && exec xdeepfm refresh "$XDEEPFM_CONFIG"'
    )
