"""Runs ranks on the nodes of a Ray cluster. Ray only places them, and has no part in a step.

    host                         child of the host        a Ray actor for each rank
    executor.py, cluster.py ---> driver.py ---- Ray ----> agent.py, which starts ordinary workers
    remote.py <------------------------ TCP ------------> agent.py, and the worker itself

The host never imports Ray, and leaves Ray's calls to the driver process. Ray's client unpickles
what the cluster sends, blocks, and exits when it loses the cluster's head. The host must do none
of those things.
"""
