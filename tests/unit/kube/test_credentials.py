import asyncio

import yaml

from sidestep.kube.credentials import Credentials


def write(path, current, token):
    users = {"operator": token, "admin": "all-powerful"}
    config = {
        "current-context": current,
        "clusters": [{"name": "lab", "cluster": {"server": "https://127.0.0.1:1"}}],
        "users": [{"name": name, "user": {"token": token}} for name, token in users.items()],
        "contexts": [{"name": name, "context": {"cluster": "lab", "user": name}} for name in users],
    }
    path.write_text(yaml.safe_dump(config))


def test_a_renewal_keeps_to_the_context_that_it_started_with(tmp_path):
    write(path := tmp_path / "kubeconfig", "operator", "first")
    credentials = Credentials(str(path), None)
    asyncio.run(credentials.load())
    write(path, "admin", "second")
    asyncio.run(credentials.load())
    assert credentials._config.api_key["BearerToken"] == "Bearer second"
