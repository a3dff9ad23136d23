"""One adapter for each workload kind, which works out the pods that it will create and finds those it has.

To add a kind, define its Adapter and list it in `registry.ADAPTERS`. It also needs a webhook rule, in
`kube/webhooks.py` and in the chart, and the right to get it.
"""
