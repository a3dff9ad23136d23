"""Small builders for Kubernetes objects. Keyword arguments that are left over go into the pod's spec."""

STEER = {"sidestep.dev/steering": "enforce"}


def template(name, *, pod_annotations=None, requests=None, **spec):
    container = {
        "name": "app",
        "image": "app:1",
        "resources": {"requests": {"cpu": "100m"} if requests is None else requests},
    }
    return {
        "metadata": {"labels": {"app": name}, "annotations": pod_annotations or {}},
        "spec": {"containers": [container], **spec},
    }


def pod(name, annotations=None, **spec):
    body = template(name, pod_annotations=annotations, **spec)
    return {"kind": "Pod", "metadata": {"name": name, **body["metadata"]}, "spec": body["spec"]}


def _object(kind, name, annotations, spec):
    return {"kind": kind, "metadata": {"name": name, "annotations": annotations or {}}, "spec": spec}


def deployment(name, replicas, annotations=None, *, kind="Deployment", **spec):
    body = {
        "replicas": replicas,
        "selector": {"matchLabels": {"app": name}},
        "template": template(name, **spec),
    }
    return _object(kind, name, annotations, body)


def stateful_set(name, replicas, annotations=None, **spec):
    body = deployment(name, replicas, annotations, kind="StatefulSet", **spec)
    body["spec"].update(serviceName=name, podManagementPolicy="Parallel")
    return body


def job(name, annotations=None, *, job_spec=None, **spec):
    body = {"template": template(name, **{"restartPolicy": "Never", **spec}), **(job_spec or {})}
    return _object("Job", name, annotations, body)


def cron_job(name, annotations=None, *, schedule="0 0 1 1 *", **spec):
    return _object(
        "CronJob",
        name,
        annotations,
        {"schedule": schedule, "jobTemplate": {"spec": job(name, **spec)["spec"]}},
    )


def policy(name="default", **spec):
    return {"kind": "SidestepPolicy", "metadata": {"name": name}, "spec": spec}
