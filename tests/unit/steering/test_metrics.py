import subprocess
import sys

SCRAPE = (
    "import prometheus_client, sidestep.steering.controller.metrics;"
    "print(prometheus_client.generate_latest().decode())"
)


def test_every_counter_starts_at_zero_so_that_increase_sees_its_first_event():
    scraped = subprocess.check_output([sys.executable, "-c", SCRAPE], text=True).splitlines()
    assert {
        'sidestep_pod_failures_total{mode="observe"} 0.0',
        'sidestep_pod_failures_total{mode="enforce"} 0.0',
        'sidestep_pods_steered_total{path="webhook"} 0.0',
        'sidestep_pods_steered_total{path="gate"} 0.0',
        'sidestep_gates_lifted_total{gate="sidestep.dev/steer"} 0.0',
        'sidestep_gates_lifted_total{gate="sidestep.dev/backoff"} 0.0',
        'sidestep_evictions_total{cause="stuck"} 0.0',
        'sidestep_evictions_total{cause="stranded"} 0.0',
    } <= set(scraped)
