"""Sums over the ranks of several nodes, by NVSHMEM's puts. `cuda/kernels/peers.py` gives the protocol."""

import ctypes
import functools
import math
import os

import torch
from torch import Tensor, distributed

from engines.llmeng.parallel.peer_memory import PeerMemory

SIGNAL_ADD = 10  # of nvshmemx_signal_op_t
RDMA_WRITES_ORDERING, ORDERED_FOR_OWNER = 118, 100  # a CUdevice_attribute, and the least value that will do


class Inboxes(PeerMemory):
    """`boxes`, [ranks, rows, 2, room], and `counts`, [ranks], are this rank's own, from `allocate`."""

    def __init__(self, rank: int, boxes: Tensor, counts: Tensor) -> None:
        late = counts.new_zeros(1, dtype=torch.int32)
        super().__init__(rank, list(boxes.transpose(1, 2)), [late] * len(boxes))
        self._own, self._counts, self._ended = boxes[rank], counts, counts.new_zeros(1)

    @staticmethod
    def connect(rows: int, width: int, dtype: torch.dtype) -> "Inboxes":
        ranks = distributed.get_world_size()
        shape = ranks, rows, 2, (width + 15) & ~15
        size = math.prod(shape) * dtype.itemsize
        memory = allocate(size + ranks * 8)
        return Inboxes(distributed.get_rank(), memory[:size].view(dtype).view(shape), memory[size:].view(torch.int64))

    def spread_late(self) -> None:
        distributed.all_reduce(self.late, distributed.ReduceOp.MAX)

    def _launch(self, out: Tensor, partial: Tensor, residual: Tensor | None, norm: Tensor | None, eps: float) -> None:
        from engines.llmeng.cuda.kernels import peers

        rank, (tokens, width) = self.rank, partial.shape
        padded = 1 << (width - 1).bit_length()
        peers.post[(tokens,)](partial, self._own, self._counts, self._ended, rank, width, padded, self._room)
        for distance in range(1, self.ranks):  # so that they do not all send to the same rank at once
            put(self._own[:tokens], self._counts[rank], (rank + distance) % self.ranks)
        peers.collect[(tokens,)](
            out, residual, norm, self._boxes, self._counts, self._ended, self.late, rank, self.patience,
            eps, width, padded, self.ranks, self._room, num_warps=8, num_stages=1,
        )  # fmt: skip


def allocate(size: int) -> Tensor:
    """Bytes of zeros, at the same place in every rank's heap. The first call starts NVSHMEM, which exits if it cannot.

    PyTorch's `rendezvous` is left out: puts do not need it, and it splits a team, which ends ranks that share a GPU.
    """
    from torch.distributed import _symmetric_memory as symmetric

    if not symmetric.is_nvshmem_available():
        raise RuntimeError("this build of PyTorch has no NVSHMEM")
    for unused in ("NCCL", "NVLS"):  # These serve its collectives, and would cost memory and time.
        os.environ.setdefault(f"NVSHMEM_DISABLE_{unused}", "1")
    symmetric.set_backend("NVSHMEM")
    memory = symmetric.empty((size,), dtype=torch.uint8, device=torch.device("cuda", torch.cuda.current_device()))
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(memory))  # Freeing it, even at exit, would wait for every rank.
    mapped = [_library().nvshmem_ptr(memory.data_ptr(), rank) for rank in range(distributed.get_world_size())]
    if not all(mapped) and not orders_network_writes():
        raise RuntimeError("this GPU may show a kernel a network's writes out of order")
    memory.zero_()
    torch.cuda.synchronize()
    return memory


def put(rows: Tensor, count: Tensor, peer: int) -> None:
    """On the current stream: copies `rows` to their place at `peer`, and then adds 1 to `count` there.

    PyTorch's own put can only set a count, to a number that a graph would repeat. NVSHMEM's non-blocking put has no
    fence before its signal. This one waits for the network, and never for the peer's GPU.
    """
    place, stream = rows.data_ptr(), torch.cuda.current_stream().cuda_stream
    _library().nvshmemx_putmem_signal_on_stream(
        place, place, rows.nbytes, count.data_ptr(), 1, SIGNAL_ADD, peer, stream
    )


def orders_network_writes() -> bool:
    """Where it does not, NVSHMEM's own waits flush them, which a Triton kernel cannot."""
    ordering = ctypes.c_int(0)
    driver = ctypes.CDLL("libcuda.so.1")
    driver.cuDeviceGetAttribute(ctypes.byref(ordering), RDMA_WRITES_ORDERING, torch.cuda.current_device())
    return ordering.value >= ORDERED_FOR_OWNER


@functools.cache
def _library() -> ctypes.CDLL:
    """The copy that PyTorch has loaded and started."""
    library = ctypes.CDLL("libnvshmem_host.so.3", os.RTLD_NOLOAD)
    address, integer = ctypes.c_void_p, ctypes.c_int
    library.nvshmem_ptr.argtypes, library.nvshmem_ptr.restype = (address, integer), address
    send = library.nvshmemx_putmem_signal_on_stream
    send.argtypes = address, address, ctypes.c_size_t, address, ctypes.c_uint64, integer, integer, address
    send.restype = None
    return library
