"""Daily retraining: check, spark-submit, torchrun, gate.

Set XDEEPFM_CONFIG in the workers' environment, with xdeepfm's programs on their PATH. SPARK_OPTIONS
and TORCHRUN_OPTIONS are optional. Each run takes the day before its own date.
"""

from datetime import UTC, datetime, timedelta

from airflow.providers.standard.operators.bash import BashOperator
from airflow.sdk import DAG, chain

JOB = "$(python -c 'import xdeepfm.jobs.retrain as job; print(job.__file__)')"
LAUNCHERS = {
    "check": "xdeepfm retrain",
    "preprocess": f'spark-submit $SPARK_OPTIONS "{JOB}"',
    "train": (
        "torchrun ${TORCHRUN_OPTIONS:---standalone --nproc-per-node=auto} -m xdeepfm.jobs.retrain"
    ),
    "gate": "xdeepfm retrain",
}

with DAG(
    "xdeepfm_retrain",
    schedule="0 3 * * *",
    start_date=datetime(2026, 1, 1, tzinfo=UTC),
    catchup=False,
    max_active_runs=1,
    # Every stage continues where it stopped, and a day that is late (status 2) may yet arrive.
    default_args={"retries": 3, "retry_delay": timedelta(minutes=30)},
):
    chain(
        *(
            BashOperator(
                task_id=stage,
                bash_command=f'{launcher} "$XDEEPFM_CONFIG" --date "$DAY" --stage {stage}',
                env={"DAY": "{{ macros.ds_add(ds, -1) }}"},
                append_env=True,
                skip_on_exit_code=3,  # a refusal is final, and the current model stays
            )
            for stage, launcher in LAUNCHERS.items()
        )
    )
