"""Keeping the server's memory flat."""

import ctypes
import platform

_M_MMAP_THRESHOLD, _M_ARENA_MAX = -3, -8

# gRPC would otherwise widen each connection's window until it buffered most of an upload.
# A fixed window allows 1 MiB a round trip: 10 MB/s for each client at 100 ms.
WINDOW_OPTIONS = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1 << 20)]


def return_freed_memory() -> None:
    """By default glibc keeps freed tensors, in a heap for each thread, and the process grows."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 2 << 20)  # Above a chunk, whose buffers are worth reusing.
        mallopt(_M_ARENA_MAX, 1)
