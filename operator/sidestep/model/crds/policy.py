"""The record of a SidestepPolicy."""

import enum
from collections.abc import Callable

import msgspec
import re2

from sidestep.model.base.conditions import Condition, parse_conditions
from sidestep.model.base.errors import SidestepError
from sidestep.model.base.modes import Mode, parse_mode
from sidestep.model.base.record import Json, Record, Ref, identity
from sidestep.model.base.selectors import Requirement, parse_label_selector
from sidestep.model.base.times import parse_duration
from sidestep.model.crds.health_settings import HEALTH_DEFAULTS, HealthSettings, parse_health_settings
from sidestep.model.crds.workload_kinds import Kinds, parse_kinds
from sidestep.model.pods.tools import GroupRule, parse_group_by

DEFAULT = "default"
# RE2 matches in time proportional to the message's length times the size of the compiled pattern.
MAX_PATTERN_SIZE = 2000


class RuleVerdict(enum.StrEnum):
    AVOID = "Avoid"
    AVOID_IF_RUNNING_ELSEWHERE = "AvoidIfRunningElsewhere"
    IGNORE = "Ignore"


class NodeMatch(enum.StrEnum):
    """How a pod's affinity names a node to avoid."""

    AUTO = "Auto"
    HOSTNAME = "Hostname"
    LABEL = "Label"


class Rule(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    verdict: RuleVerdict
    pod_reasons: frozenset[str] = frozenset()
    container_reasons: frozenset[str] = frozenset()
    exit_codes: frozenset[int] = frozenset()
    event_reasons: frozenset[str] = frozenset()
    message: Callable[[str], object] | None = None
    after: float | None = None


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """A policy's spec. The defaults are those in force without a policy."""

    mode: Mode = Mode.ENFORCE
    namespace_selector: tuple[Requirement, ...] = ()
    avoid_for: float = 180.0
    max_avoid_for: float = 12 * 3600.0
    # A shortage of pod IPs often clears within 90 s.
    stuck_after: float = 120.0
    max_avoided_percent: int = 50
    # For each pod that a Job may run at once.
    free_retries: int = 3
    evict: bool = True
    evictions_per_minute: int = 30
    extra_owner_kinds: frozenset[str] = frozenset()
    rules: tuple[Rule, ...] = ()
    node_match: NodeMatch = NodeMatch.AUTO
    suspect_after: int = 3
    claims_after: float = 60.0
    release_idle_claims: bool = False
    # More workload kinds for the quota check.
    quota_kinds: Kinds = ()
    node_health: HealthSettings = HEALTH_DEFAULTS
    # Whether pods that start and then fail are acted on, or only reported.
    crashes: Mode = Mode.OBSERVE
    hung_after: float = 900.0
    # Labels and annotations that join pods into one workload, tried before those of the known tools.
    group_by: tuple[GroupRule, ...] = ()


DEFAULTS = Settings()


class Policy(Record, frozen=True, kw_only=True, gc=False):
    settings: Settings = DEFAULTS
    # What is wrong with the spec, in which case `settings` come from the last good one.
    problem: str = ""
    good_spec: Json | None = None
    generation: int = 0
    conditions: tuple[Condition, ...] = ()
    status: Json = {}

    @property
    def ref(self) -> Ref:
        return Ref("sidestep.dev/v1alpha1", "SidestepPolicy", self.name, self.uid)


def parse_policy(body: Json) -> Policy:
    spec, status = body.get("spec") or {}, body.get("status") or {}
    problem, good = "", spec
    try:
        settings = parse_settings(spec)
    except SidestepError as error:
        problem, good = str(error), status.get("lastGoodSpec")
        settings = _fallback(spec, good)
    return Policy(
        **identity(body),
        settings=settings,
        problem=problem,
        good_spec=good,
        generation=body["metadata"].get("generation", 0),
        conditions=parse_conditions(status),
        status=status,
    )


def _fallback(spec: Json, good: Json | None) -> Settings:
    """The last good settings. Weakening the mode is never held up by a mistake elsewhere in the spec."""
    try:
        # With rules missing, Sidestep could act on what the admin meant it to ignore.
        settings = Settings(mode=Mode.OBSERVE) if good is None else parse_settings(good)
    except SidestepError:
        settings = Settings(mode=Mode.OBSERVE)
    health = settings.node_health
    return msgspec.structs.replace(
        settings,
        mode=min(settings.mode, _mode(spec)),
        crashes=min(settings.crashes, _mode({"mode": spec.get("crashes", "Observe")})),
        node_health=msgspec.structs.replace(
            health, mode=min(health.mode, _mode(spec.get("nodeHealth") or {}))
        ),
    )


def _mode(spec: Json) -> Mode:
    mode = parse_mode(spec.get("mode", "Enforce"))
    return Mode.OBSERVE if mode is None else mode


def parse_settings(spec: Json) -> Settings:
    eviction, claims = spec.get("eviction") or {}, spec.get("resourceClaims") or {}
    return Settings(
        mode=_mode(spec),
        namespace_selector=parse_label_selector(spec.get("namespaceSelector")),
        avoid_for=_duration(spec, "avoidFor", DEFAULTS.avoid_for),
        max_avoid_for=_duration(spec, "maxAvoidFor", DEFAULTS.max_avoid_for),
        stuck_after=_duration(spec, "stuckAfter", DEFAULTS.stuck_after),
        max_avoided_percent=spec.get("maxAvoidedPercent", DEFAULTS.max_avoided_percent),
        free_retries=spec.get("freeRetries", DEFAULTS.free_retries),
        evict=eviction.get("enabled", DEFAULTS.evict),
        evictions_per_minute=eviction.get("maxPerMinute", DEFAULTS.evictions_per_minute),
        extra_owner_kinds=frozenset(eviction.get("extraOwnerKinds") or ()),
        rules=tuple(map(parse_rule, spec.get("rules") or ())),
        node_match=NodeMatch(spec.get("nodeMatch", DEFAULTS.node_match)),
        suspect_after=spec.get("suspectAfterWorkloads", DEFAULTS.suspect_after),
        claims_after=_duration(claims, "after", DEFAULTS.claims_after),
        release_idle_claims=claims.get("releaseIdle", DEFAULTS.release_idle_claims),
        quota_kinds=parse_kinds((spec.get("quota") or {}).get("kinds")),
        node_health=parse_health_settings(spec.get("nodeHealth") or {}),
        crashes=_mode({"mode": spec.get("crashes", "Observe")}),
        hung_after=_duration(spec, "hungAfter", DEFAULTS.hung_after),
        group_by=parse_group_by(spec.get("groupBy")),
    )


def _duration(section: Json, field: str, default: float) -> float:
    return parse_duration(section[field]) if field in section else default


def parse_rule(raw: Json) -> Rule:
    match = raw["match"]
    return Rule(
        name=raw["name"],
        verdict=RuleVerdict(raw["verdict"]),
        pod_reasons=frozenset(match.get("podReasons") or ()),
        container_reasons=frozenset(match.get("containerReasons") or ()),
        exit_codes=frozenset(match.get("exitCodes") or ()),
        event_reasons=frozenset(match.get("eventReasons") or ()),
        message=_pattern(raw["name"], match["message"]) if match.get("message") else None,
        after=parse_duration(raw["after"]) if "after" in raw else None,
    )


def _pattern(rule: str, text: str) -> Callable[[str], object]:
    options = re2.Options()
    options.log_errors = False
    options.never_capture = True
    options.max_mem = 1 << 18
    try:
        pattern = re2.compile(text, options)
    except re2.error as error:
        cause = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else error
        raise SidestepError(f"rule {rule}: match.message is not an RE2 pattern: {cause}") from None
    if pattern.programsize > MAX_PATTERN_SIZE:
        raise SidestepError(f"rule {rule}: match.message compiles to over {MAX_PATTERN_SIZE} instructions")
    search: Callable[[str], object] = pattern.search
    return search
