"""Limits on connections and bodies, so that no client can exhaust the host's memory.

The limits on a body's JSON are in `protocol/common/json_shape.py`, and those on its choices are in
`frontend/inputs/planner.py`.
"""

MAX_CONNECTIONS = 2**14  # or fewer, if the system allows too few open files
MAX_PIPELINED_REQUESTS = 32  # on one connection
MAX_HEAD_BYTES = 64 * 2**10
MAX_BODY_BYTES = 16 * 2**20
MAX_ARRIVING_BYTES = 512 * 2**20  # of all bodies together
SMALL_BODY_BYTES = 64 * 2**10  # a body this small is exempt from MAX_ARRIVING_BYTES
