"""Narrows a report to some nodes, or to some pods' requests."""

from dataclasses import dataclass

from sidestep.model.pod import Pod

PHASES = ("Pending", "Running", "Succeeded", "Failed", "Unknown")


@dataclass(frozen=True, kw_only=True)
class Selection:
    namespace: str = ""
    phases: frozenset[str] = frozenset()
    # None is the whole cluster, with the pods and devices that are on no node.
    nodes: frozenset[str] | None = None

    @property
    def narrows_pods(self) -> bool:
        return bool(self.namespace or self.phases)

    def has_node(self, name: str) -> bool:
        return self.nodes is None or name in self.nodes

    def has_pod(self, pod: Pod) -> bool:
        return (
            self.namespace in ("", pod.namespace)
            and (not self.phases or pod.phase in self.phases)
            and self.has_node(pod.node)
        )


EVERYTHING = Selection()
