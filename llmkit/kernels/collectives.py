"""Communication between ranks: fixed-order sums, gathers, and sends between pipeline stages."""

import datetime
import os
import socket
from collections.abc import Callable, Sequence

import psutil
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import TCPStore  # type: ignore[attr-defined]

_NEVER = datetime.timedelta(days=30)  # the host enforces the timeouts
_LARGE = 2**19  # bytes per rank; above this, the extra traffic costs more than a second round

# PyTorch 2.13 renamed it, and warns of the old name.
_gather_into = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


def open_rendezvous(address: str, ranks: int) -> TCPStore:
    """Open the store through which the ranks find each other.

    It is given a socket that is bound to `address`, since by default it binds every address.
    """
    listener = socket.create_server((address, 0))
    port = listener.getsockname()[1]
    return TCPStore(
        address,
        port,
        ranks,
        is_master=True,
        timeout=_NEVER,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def init_process_group(
    rank: int, ranks: int, own_address: str, rendezvous: tuple[str, int], device: torch.device
) -> None:
    """Join the process group, listening only on the interface that has `own_address`."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == own_address for each in addresses):
            os.environ["GLOO_SOCKET_IFNAME"] = name
            # Between machines, an operator may have chosen a faster link for the GPUs.
            if own_address.startswith("127.") or "NCCL_SOCKET_IFNAME" not in os.environ:
                os.environ["NCCL_SOCKET_IFNAME"] = name
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        store=TCPStore(*rendezvous, ranks, timeout=_NEVER),
        rank=rank,
        world_size=ranks,
        timeout=_NEVER,
        device_id=device if device.type == "cuda" else None,
    )


class Neighbours:
    """Sends to and receives from the ranks with the same shard in the adjacent pipeline stages."""

    def __init__(self, shards: int) -> None:
        self._before, self._after = dist.get_rank() - shards, dist.get_rank() + shards

    def receive(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            dist.recv(tensor, self._before)

    def send(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            dist.send(tensor, self._after)


class Collectives:
    """Collectives among the `ranks` of one stage. Every rank of every stage must create one."""

    def __init__(self, ranks: int, device: torch.device, *, ordered: bool = True) -> None:
        self._ranks, self._ordered, self._group = ranks, ordered, None
        if ranks < dist.get_world_size():
            self._group, _ = dist.new_subgroups(ranks, timeout=_NEVER)
        self._buffers = [torch.empty(0, dtype=torch.uint8, device=device)]

    def sum(self, x: Tensor, add_in_order: Callable[[Tensor, Tensor], None]) -> None:
        """Sum `x` over the ranks in place, in rank order unless `ordered` is off.

        A ring all-reduce would add each element in an order that depends on its place in the batch.
        """
        flat, ranks = x.view(-1), self._ranks
        if not self._ordered:
            dist.all_reduce(flat, group=self._group)
        elif ranks > 2 and flat.nbytes > _LARGE and len(flat) % (16 * ranks) == 0:
            # Each rank sums one piece, in the same order, and so sends no more than in a ring.
            buffer = self._buffer(flat, ranks + 1, len(flat) // ranks)
            dist.all_to_all_single(buffer[:ranks].view(-1), flat, group=self._group)
            add_in_order(buffer[:ranks], buffer[ranks])
            _gather_into(flat, buffer[ranks], group=self._group)
        else:
            add_in_order(self._gather(flat), flat)

    def any(self, flag: bool) -> bool:
        """Whether `flag` is set on any rank. This synchronizes with the device."""
        votes = self._buffers[0].new_full((1,), flag, dtype=torch.int32)
        dist.all_reduce(votes, group=self._group)
        return bool(votes.item())

    def join_columns(self, x: Tensor, widths: Sequence[int], out: Tensor) -> None:
        """Concatenate the ranks' `x`, which have the given widths, along the columns."""
        padded = torch.nn.functional.pad(x, (0, max(widths) - x.shape[1]))
        parts = zip(self._gather(padded.view(-1)).view(-1, *padded.shape), widths, strict=True)
        torch.cat([part[:, :width] for part, width in parts], dim=1, out=out)

    def _gather(self, flat: Tensor) -> Tensor:
        buffer = self._buffer(flat, self._ranks, len(flat))
        _gather_into(buffer.view(-1), flat, group=self._group)
        return buffer

    def _buffer(self, like: Tensor, rows: int, width: int) -> Tensor:
        size = rows * width * like.element_size()
        if len(self._buffers[-1]) < size:
            # Old buffers are kept because CUDA graphs hold their addresses. Doubling the size
            # bounds their total.
            self._buffers.append(self._buffers[-1].new_empty(max(size, 2 * len(self._buffers[-1]))))
        return self._buffers[-1][:size].view(like.dtype).view(rows, width)
