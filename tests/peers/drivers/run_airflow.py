"""Runs a DAG with one KubernetesPodOperator task, which has three tries."""

import json
import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

os.environ.update(
    AIRFLOW__CORE__DAGS_FOLDER=str(Path(__file__).parent),
    AIRFLOW__CORE__LOAD_EXAMPLES="False",
    AIRFLOW_CONN_KUBERNETES_DEFAULT='{"conn_type": "kubernetes"}',
)

from airflow.providers.cncf.kubernetes.operators.pod import KubernetesPodOperator
from airflow.sdk import DAG

case = json.loads(os.environ["CASE"])
with DAG("sales") as dag:
    KubernetesPodOperator(
        task_id="load",
        namespace=case["namespace"],
        image="app:1",
        affinity=case["affinity"],
        annotations={"lab.sidestep.dev/run-for": "1"},
        config_file=os.environ["KUBECONFIG"],
        in_cluster=False,
        get_logs=False,
        startup_timeout_seconds=case["timeout"],
        startup_check_interval_seconds=1,
        retries=2,
        retry_delay=timedelta(seconds=1),
    )

if __name__ == "__main__":
    subprocess.run([sys.executable, "-m", "airflow", "db", "migrate"], check=True)
    state = dag.test().state
    print("RESULT", "succeeded" if state == "success" else "failed")
