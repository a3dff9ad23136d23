"""Spark's settings, as spark-submit receives them from a SparkApplication."""

import re

from sidestep.quota.fields import Field

MIB = 1 << 20
_SIZE = re.compile(r"([0-9]{1,18})(b|[kmgtp]b?)?")
_FACTOR = re.compile(r"(?:[0-9]{1,6}\.?[0-9]{0,20}|\.[0-9]{1,20})(?:[eE][+-]?[0-9])?")
_ROLE_FIELDS = {
    "cores": "spark.{}.cores",
    "coreRequest": "spark.kubernetes.{}.request.cores",
    "coreLimit": "spark.kubernetes.{}.limit.cores",
    "memory": "spark.{}.memory",
    "memoryOverhead": "spark.{}.memoryOverhead",
}


class Settings:
    """The Spark operator passes the spec's own fields after `sparkConf`, so they win."""

    def __init__(self, spec: Field) -> None:
        fields = {
            "spark.kubernetes.memoryOverheadFactor": spec["memoryOverheadFactor"],
            "spark.executor.instances": spec["executor"]["instances"],
        }
        for role in ("driver", "executor"):
            fields |= {key.format(role): spec[role][name] for name, key in _ROLE_FIELDS.items()}
        dynamic = spec["dynamicAllocation"]
        if dynamic["enabled"].flag():
            names = ("enabled", "initialExecutors", "minExecutors", "maxExecutors")
            fields |= {f"spark.dynamicAllocation.{name}": dynamic[name] for name in names}
        self._conf = spec["sparkConf"]
        self._fields = {key: field for key, field in fields.items() if field}

    def __getitem__(self, key: str) -> Field:
        return self._fields.get(key) or self._conf[key]

    def resources(self, role: str) -> dict[str, int]:
        """Counts of GPUs and the like, by their Kubernetes names."""
        found = {}
        for key, amount in self._conf.entries():
            if match := re.fullmatch(rf"(spark\.{role}\.resource\.([^.]+))\.amount", key):
                vendor = self[f"{match[1]}.vendor"]
                if not vendor:
                    raise vendor.wrong("a vendor such as nvidia.com")
                found[f"{vendor.text()}/{match[2]}"] = amount.count()
        return found


def mebibytes(field: Field, default: int = 0, *, bare_unit: str = "m") -> int:
    """A Java memory string. Its units are powers of 1024 in either letter case, and it has no fractions."""
    if not field:
        return default
    match = _SIZE.fullmatch(field.text().lower())
    if not match:
        raise field.wrong("a Spark size such as 512m or 4g")
    return (int(match[1]) << 10 * "bkmgtp".index((match[2] or bare_unit)[0])) // MIB


def factor(field: Field, default: float) -> float:
    if field and not _FACTOR.fullmatch(field.text()):
        raise field.wrong("a number such as 0.1")
    return float(field.text()) if field else default
