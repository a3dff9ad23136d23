from tests.support.stored import STORED, lost


def test_the_crds_accept_what_321ff49_stored_and_prune_nothing(kube):
    for body in STORED:
        kind, name = body["kind"], body["metadata"]["name"]
        kube.create({**body, "metadata": {"name": name}}, fieldValidation="Strict")
        if kind == "SidestepPolicy":
            kube.patch(kind, name, {"status": body["status"]}, sub="status", fieldValidation="Strict")
        assert not lost(body, kube.get(kind, name))
