import pytest

from tests.support.quota import start_operator
from tests.support.spark import spark_crds


@pytest.fixture
def operator(world):
    return start_operator(world)


@pytest.fixture
def spark_operator(kube, operator):
    """Sidestep, and Spark's CRDs, which arrive after it has started."""
    with spark_crds(kube):
        yield operator
