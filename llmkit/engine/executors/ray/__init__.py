"""Ranks on the nodes of a Ray cluster. Ray finds the room, and has no part in a step.

    host                         child of the host        a Ray actor for each rank
    executor.py, cluster.py ---> driver.py ---- Ray ----> agent.py, which starts ordinary workers
    remote.py <------------------------ TCP ------------> agent.py, and the worker itself

Only the driver imports Ray. It unpickles what the cluster sends, blocks, and exits when it loses
the cluster's head, and the host may do none of those.
"""
