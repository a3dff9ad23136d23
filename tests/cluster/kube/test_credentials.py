"""Who the real API server takes Sidestep to be. The real kubectl, given the same file, is the oracle."""

import asyncio
import json
import subprocess
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from sidestep.kube.client import Client
from sidestep.kube.credentials import Credentials
from sidestep.kube.impersonation import Impersonation
from sidestep.lab.cluster import start_lab
from sidestep.lab.processes import free_port
from tests.support.clock import FakeClock
from tests.support.world import sidestep

V1 = "client.authentication.k8s.io/v1"
REVIEWS = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
CA_KEY = ec.generate_private_key(ec.SECP256R1())


def issue(user, key=None):
    """Returns a client certificate and its key. Given the CA's own key, it returns the CA's certificate."""
    key, now, pem = (
        key or ec.generate_private_key(ec.SECP256R1()),
        datetime.now(UTC),
        serialization.Encoding.PEM,
    )
    subject, issuer = (x509.Name.from_rfc4514_string(f"CN={name}") for name in (user, "ca"))
    certificate = (
        x509.CertificateBuilder(
            issuer,
            subject,
            key.public_key(),
            x509.random_serial_number(),
            now - timedelta(1),
            now + timedelta(1),
        )
        .add_extension(x509.BasicConstraints(ca=key is CA_KEY, path_length=None), critical=True)
        .sign(CA_KEY, hashes.SHA256())
    )
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return certificate.public_bytes(pem).decode(), private.decode()


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    (ca := tmp_path_factory.mktemp("ca") / "ca.crt").write_text(issue("ca", CA_KEY)[0])
    with start_lab(api_flags=[f"--client-ca-file={ca}"]) as lab:
        lab.token = json.loads(lab.kubeconfig.read_text())["users"][0]["user"]["token"]
        yield lab


def kubeconfig(lab, folder, user, **cluster):
    config = json.loads(lab.kubeconfig.read_text())
    config["users"][0]["user"] = user
    config["clusters"][0]["cluster"].update(cluster)
    (path := folder / "config").write_text(json.dumps(config))
    return path


def plugin(folder, **fields):
    """A user whose plugin saves its input in `asked`, and prints what `answer` has written."""
    (script := folder / "bin/login").parent.mkdir(exist_ok=True)
    script.write_text(f'#!/bin/sh\nprintf %s "$KUBERNETES_EXEC_INFO" > {folder}/asked\ncat {folder}/answer\n')
    script.chmod(0o755)
    return {"exec": {"apiVersion": V1, "command": "./bin/login", "interactiveMode": "Never", **fields}}


def answer(folder, **status):
    (folder / "answer").write_text(json.dumps({"apiVersion": V1, "kind": "ExecCredential", "status": status}))


async def user_of(client):
    return (await client.request("POST", REVIEWS, {}))["status"]["userInfo"]


def whoami(path, **flags):
    async def ask():
        credentials = Credentials(str(path), None, impersonate=Impersonation(**flags))
        await credentials.load()
        async with credentials.session() as session:
            return await user_of(Client(credentials, session))

    return asyncio.run(ask())


def kubectl_whoami(lab, path, *flags):
    command = [lab.plane.binaries / "kubectl", f"--kubeconfig={path}", "auth", "whoami", "-ojson", *flags]
    printed = subprocess.check_output(command, env={"HOME": str(path.parent), "PATH": "/usr/bin:/bin"})
    return json.loads(printed)["status"]["userInfo"]


def test_impersonation_is_kubectls(lab, tmp_path):
    extra = {"example.com/cost centre%": ["a", "b"]}
    fields = {"as": "zoë", "as-uid": "7", "as-groups": ["ml team", "x"], "as-user-extra": extra}
    path = kubeconfig(lab, tmp_path, {"token": lab.token, **fields})
    expected = {
        "username": "zoë",
        "uid": "7",
        "groups": ["ml team", "x", "system:authenticated"],
        "extra": extra,
    }
    assert whoami(path) == kubectl_whoami(lab, path) == expected
    assert (
        whoami(path, user="joe") == kubectl_whoami(lab, path, "--as=joe") == {**expected, "username": "joe"}
    )
    assert whoami(path, groups=("y",), uid="8") == kubectl_whoami(lab, path, "--as-group=y", "--as-uid=8")


def test_a_command_has_only_the_rights_of_the_user_that_it_acts_as(lab, tmp_path):
    def quota(*flags, path=lab.kubeconfig):
        return sidestep("quota", *flags, kubeconfig=path)

    assert 'User "jane" cannot list' in quota("--as=jane").stderr
    assert quota("--as=jane", "--as-group=a", "--as-group=system:masters", "--as-uid=1").returncode == 0
    as_jane = kubeconfig(lab, tmp_path, {"token": lab.token, "as": "jane"})
    assert 'User "jane" cannot list' in quota(path=as_jane).stderr
    assert quota("--as=").returncode == 2


def test_the_operator_acts_as_another_user_too(lab):
    refused = sidestep(
        "run", "--as=system:anonymous", f"--status-port={free_port()}", kubeconfig=lab.kubeconfig
    )
    assert refused.returncode == 1
    assert 'User "system:anonymous" cannot' in refused.stderr


@pytest.mark.parametrize("provide", [True, False])
def test_a_relative_plugin_is_asked_what_kubectl_asks_it(lab, tmp_path, provide):
    extensions = [{"name": "client.authentication.k8s.io/exec", "extension": {"audience": "lab"}}]
    user = plugin(tmp_path, provideClusterInfo=provide)
    path = kubeconfig(lab, tmp_path, user, extensions=extensions, **{"tls-server-name": "localhost"})
    answer(tmp_path, token=lab.token)
    assert whoami(path)["username"] == "admin"
    asked = json.loads((tmp_path / "asked").read_text())
    (tmp_path / "asked").unlink()
    kubectl_whoami(lab, path)
    assert asked == json.loads((tmp_path / "asked").read_text())
    assert ("cluster" in asked["spec"]) is provide


@pytest.mark.parametrize("source", ["files", "plugin"])
def test_an_open_session_takes_up_a_renewed_client_certificate(lab, tmp_path, source, caplog):
    def renew(certificate, key):
        answer(tmp_path, clientCertificateData=certificate, clientKeyData=key)
        (tmp_path / "tls.crt").write_text(certificate)
        (tmp_path / "tls.key").write_text(key)

    files = {"client-certificate": "tls.crt", "client-key": "tls.key"}
    path, clock = kubeconfig(lab, tmp_path, files if source == "files" else plugin(tmp_path)), FakeClock()

    async def scenario():
        renew(*issue("first"))
        credentials = Credentials(str(path), None, clock=clock)
        await credentials.load()
        async with credentials.session() as session:

            async def a_minute_later():
                clock.elapsed += 61
                return (await user_of(Client(credentials, session)))["username"]

            assert await a_minute_later() == "first"
            certificate, key = issue("second")
            renew(certificate, issue("other")[1])  # As when only one of the two files has been replaced yet.
            assert await a_minute_later() == "first"
            assert "Keeping the old credentials" in caplog.text
            renew(certificate, key)
            assert await a_minute_later() == "second"

    asyncio.run(scenario())
