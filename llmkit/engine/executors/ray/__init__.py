"""Runs ranks on the nodes of a Ray cluster. Ray only places them, and has no part in a step.

    host                            child of the host       a Ray actor for each rank
    executor.py, driver_client.py --> driver.py --- Ray ---> agent.py, which starts the workers
    agent_client.py <-------------------- TCP ------------> agent.py, and each worker

Ray chooses the nodes, reserves their resources, starts the agents, and ends them if the server
dies. Each module's docstring says why Ray does not do that module's work too.
"""
