"""The node labels that `nodeMatch: Label` needs, and what a policy's status says."""

from collections.abc import Iterable

from sidestep.model.conditions import Condition, condition, dump_conditions, stamped
from sidestep.model.modes import Mode
from sidestep.model.names import NODE_LABEL
from sidestep.model.node import Node
from sidestep.model.policy import DEFAULT, Policy, Settings
from sidestep.model.record import Json
from sidestep.model.store import Store


def label_changes(store: Store, labelled: Iterable[Node], now: float) -> list[tuple[Node, str | None]]:
    """Each node with its new value, or None to remove the label. Observe and a pause change no node."""
    if store.ceiling(now)[0] == Mode.OBSERVE and store.defaults.match_by_label:
        return []
    wanted = set()
    if store.defaults.match_by_label and store.ceiling(now)[0] == Mode.ENFORCE:
        wanted = {r.node_uid for d in store.detours if d.mode == str(Mode.ENFORCE) for r in d.avoided(now)}
    nodes = [node for uid in sorted(wanted) if (node := store.nodes.get(uid))]
    return [
        *((node, node.uid) for node in nodes if node.labels.get(NODE_LABEL) != node.uid),
        *((node, None) for node in labelled if node.uid not in wanted),
    ]


def node_match_condition(defaults: Settings, *, karpenter: bool, forbidden: bool) -> Condition:
    if forbidden and defaults.match_by_label:
        text = "Sidestep may not patch nodes, so it steers by hostname; grant the node-label role."
        return condition("NodeMatchReady", False, "Forbidden", text)
    if karpenter and not defaults.match_by_label:
        text = "Karpenter adds no nodes for pods steered by hostname; set nodeMatch: Label in the policy."
        return condition("NodeMatchReady", False, "KarpenterNeedsLabel", text)
    return condition("NodeMatchReady", True, "Ready", "Nothing is known to stand in its way.")


def labels_forbidden(store: Store) -> bool:
    """As the leader has found, and told every replica through the policy's status."""
    policy = store.policies.named("", DEFAULT)
    return policy is not None and any(c.reason == "Forbidden" for c in policy.conditions)


def policy_status(policy: Policy, node_match: Condition, now: float) -> Json:
    valid = condition("Valid", True, "Accepted", "The spec is in force.")
    if policy.problem:
        instead = (
            "The last good spec stays in force"
            if policy.good_spec is not None
            else "Until then it only observes"
        )
        valid = condition("Valid", False, "InvalidSpec", f"{policy.problem}. Correct that. {instead}.")
    conditions = stamped([valid, node_match] if policy.name == DEFAULT else [valid], policy.conditions, now)
    status: Json = {"conditions": dump_conditions(conditions, policy.generation)}
    if policy.good_spec is not None:
        status["lastGoodSpec"] = policy.good_spec
    return status
