"""Notes about the operator's state that any command can print beside its output."""

import contextlib

from sidestep.kube import lease
from sidestep.kube.client import ApiError, Client
from sidestep.kube.pause import paused_until
from sidestep.model.store import Store


async def operator_notes(client: Client, own_namespace: str, store: Store, about: str = "") -> list[str]:
    """Says if no operator is at work, at all or in the namespace `about`.

    It also reads the pause and `--mode` into the Store. Tenants may not see any of that.
    """
    with contextlib.suppress(ApiError):
        store.paused_until = await paused_until(client, own_namespace)
        if not (leader := await lease.leader(client, own_namespace)):
            return [
                f"No operator is leading in {own_namespace}, so nothing is being done; try `sidestep doctor`."
            ]
        store.mode = leader.remit.mode
        if about and not leader.remit.watches(about):
            return [f"The operator watches {leader.remit.scope}, so it does nothing in {about}."]
    return []
