"""Stand-ins for the Spark operator's CRDs. Nothing runs the applications."""

from tests.support.custom_kinds import stand_in_crds


def spark_crds(kube):
    return stand_in_crds(kube, "SparkApplication", "ScheduledSparkApplication")
