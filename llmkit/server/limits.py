"""Bounds on requests, so that no client can take the host's memory or its event loop."""

MAX_CONNECTIONS = 2**14  # or fewer, if the system allows too few open files
MAX_PIPELINED_REQUESTS = 32  # on one connection
MAX_HEAD_BYTES = 64 * 2**10
MAX_BODY_BYTES = 16 * 2**20
MAX_ARRIVING_BYTES = 512 * 2**20  # of all bodies together
SMALL_BODY_BYTES = 64 * 2**10  # such a body is taken even then
