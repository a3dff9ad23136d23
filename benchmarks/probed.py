"""Runs Sidestep, or a stock kopf operator that only counts pods, and prints its longest event-loop stall."""

import asyncio
import sys
import time


async def watch_loop():
    longest = 0.0
    while True:
        before = time.monotonic()
        await asyncio.sleep(0.01)
        if (stall := time.monotonic() - before - 0.01) > longest:
            longest = stall
            print(f"stall {longest:.3f}", flush=True)


def stock(expected):
    import kopf

    seen = set()

    @kopf.on.login()
    def login(**kwargs):
        return kopf.login_with_kubeconfig(**kwargs)

    @kopf.on.event("v1", "pods")
    async def count(uid, **_):
        seen.add(uid)
        if len(seen) == expected:
            print("counted", flush=True)

    async def main():
        await asyncio.gather(watch_loop(), kopf.operator(standalone=True, clusterwide=True))

    asyncio.run(main())


def sidestep():
    from sidestep.app import operator
    from sidestep.app.main import main

    run_operator = operator.run_operator

    async def probed(options):
        watcher = asyncio.create_task(watch_loop())
        await run_operator(options)
        watcher.cancel()

    operator.run_operator = probed
    main()


if __name__ == "__main__":
    stock(int(sys.argv[2])) if sys.argv[1] == "stock" else sidestep()
