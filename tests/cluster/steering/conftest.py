import pytest


@pytest.fixture(autouse=True)
def each_workload_for_itself(no_node_health):
    """These tests are of a workload's own steering, which a quarantine would get ahead of."""
