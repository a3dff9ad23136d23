import subprocess
import sys

from sidestep.runtime.metrics import LISTINGS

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


START_UP = """
import prometheus_client, sidestep.app.operator
from sidestep.claims.controller.metrics import initialise
from sidestep.quota.controller.metrics import create_series
from sidestep.runtime.metrics import start_at_zero
initialise(), create_series(()), start_at_zero(loops=["steering"], webhooks=["steer"])
for family in prometheus_client.REGISTRY.collect():
    if family.type == "counter" and family.name.startswith("sidestep"):
        print(family.name, *{s.value for s in family.samples if s.name.endswith("_total")})
"""


def test_no_counter_of_any_feature_is_without_a_series_at_start_up():
    lines = subprocess.check_output([sys.executable, "-c", START_UP], text=True).splitlines()
    values = dict(line.partition(" ")[::2] for line in lines)
    assert {"sidestep_probes", "sidestep_quota_verdicts", "sidestep_writes"} <= set(values)
    # Each watch creates its own series of listings.
    assert [name for name, value in values.items() if value != "0.0"] == [LISTINGS.describe()[0].name]
