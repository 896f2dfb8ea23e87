"""Daily retraining: check, spark-submit, torchrun, gate.

Set XDEEPFM_CONFIG in the workers' environment, with xdeepfm's programs on their PATH. SPARK_OPTIONS
is optional. Training runs on the worker, with the config's train.nproc ranks, unless
TORCHRUN_OPTIONS joins it to other nodes. Relative paths start at XDEEPFM_HOME, or else the home.
Each run takes the day before its own date, or before it was triggered if it has no date.
"""

from datetime import UTC, datetime, timedelta

from airflow.providers.standard.operators.bash import BashOperator
from airflow.sdk import DAG, chain

DAY = "{{ macros.ds_add((dag_run.logical_date or dag_run.run_after) | ds, -1) }}"
# Airflow would start each stage in a temporary folder, and delete that afterwards.
AT_HOME = 'cd "${XDEEPFM_HOME:-$HOME}" && exec'
ARGUMENTS = '"$XDEEPFM_CONFIG" --date "$DAY"'
JOB = "$(python -c 'import xdeepfm.jobs.retrain as job; print(job.__file__)')"
# The timeout is for a save. Set Airflow's killed_task_cleanup_time as long.
TORCHRUN = "torchrun --shutdown-timeout=840 $TORCHRUN_OPTIONS -m xdeepfm.jobs.retrain"
LAUNCHERS = {
    "check": "xdeepfm retrain",
    "preprocess": f'spark-submit $SPARK_OPTIONS "{JOB}"',
    # torchrun's store listens on every interface, so one machine trains without it.
    "train": f'$([ -z "$TORCHRUN_OPTIONS" ] && echo xdeepfm retrain || echo {TORCHRUN})',
    "gate": "xdeepfm retrain",
}

with DAG(
    "xdeepfm_retrain",
    schedule="0 3 * * *",
    start_date=datetime(2026, 1, 1, tzinfo=UTC),
    catchup=False,
    max_active_runs=1,
    dagrun_timeout=timedelta(hours=47),
    default_args={"retry_delay": timedelta(minutes=30)},
) as dag:
    chain(
        *(
            BashOperator(
                task_id=stage,
                bash_command=f"{AT_HOME} {launcher} {ARGUMENTS} --stage {stage}",
                env={"DAY": DAY},
                append_env=True,
                # A late day (status 2) is waited for. Any stage continues where it stopped.
                retries=40 if stage == "check" else 5,
                skip_on_exit_code=3,  # a refusal is final, and the current model stays
            )
            for stage, launcher in LAUNCHERS.items()
        )
    )
