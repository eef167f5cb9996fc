"""Joins several processes into one mesh, and moves data between their hosts and its devices.

Every process runs the same host code on the same requests, and so launches the same steps.
"""

import hashlib
import ipaddress
import os
import secrets
import socket
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax._src.distributed import global_state
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding
from jaxtyping import Array, Shaped

from dsa_jax.common.warn import warn
from dsa_jax.errors import RefusalError
from dsa_jax.sharding import watch

HEARTBEAT_SECONDS = 30  # After this much silence a process counts as dead, and the others end.
_WATCH_ENTRY = "dsa-jax/watch"  # In the coordinator's store: where process 0 listens, and a key.


def init_distributed(
    coordinator: str | None = None, num_processes: int | None = None, process_id: int | None = None
) -> None:
    """Joins this process to the others. Call it before anything else uses JAX.

    Args:
        coordinator: "host:port" of process 0.
        num_processes: How many join.
        process_id: From 0.

    What is left out comes from the cluster's environment (SLURM, Open MPI).
    """
    coordinator = coordinator or os.environ.get("JAX_COORDINATOR_ADDRESS")
    try:
        jax.distributed.initialize(
            coordinator,
            num_processes,
            process_id,
            coordinator_bind_address=_bind_address(coordinator),
            heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
        )
    except (ValueError, TypeError, RuntimeError) as error:
        cure = ""
        if "defined" in str(error):
            cure = " Start under SLURM or Open MPI, or give the coordinator, the number of "
            cure += "processes and this one's id."
        raise RefusalError(f"cannot join the other processes: {error}{cure}") from None
    if global_state.num_processes > 1:
        _start_watch()
    if joined() and jax.default_backend() == "cpu" and jax.config.jax_compilation_cache_dir:
        # With a filled cache, the first step hangs in its collectives.
        warn("the compile cache is off: several CPU processes cannot use it")
        jax.config.update("jax_enable_compilation_cache", False)


def _start_watch() -> None:
    """Process 0 listens where its coordinator does, on a free port, until all have connected."""
    process, address = global_state.process_id, str(global_state.coordinator_address)
    if process == 0:
        bound = _bind_address(address) or os.environ.get("JAX_COORDINATOR_BIND_ADDRESS", ":0")
        listener, key = _listen_on(_host(bound)), secrets.token_hex(16)
        own = watch.Watch(process, key, jax.distributed.is_initialized)
        own.lead(listener, others=global_state.num_processes - 1)
        store().key_value_set(_WATCH_ENTRY, f"{listener.getsockname()[1]} {key}")
        return
    port, key = store().blocking_key_value_get(_WATCH_ENTRY, 1000 * HEARTBEAT_SECONDS).split()
    try:
        link = socket.create_connection((_host(address), int(port)), HEARTBEAT_SECONDS)
    except OSError as error:
        warn(
            f"cannot reach port {port} of process 0 ({error}), so if a process fails, the others "
            "may wait 5 minutes for it"
        )
    else:
        watch.Watch(process, key, jax.distributed.is_initialized).follow(link)


def _host(address: str) -> str:
    return address.rpartition(":")[0].strip("[]")


def _listen_on(host: str) -> socket.socket:
    """An empty host is every interface."""
    both = host in ("", "::") and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
    return socket.create_server(
        (host, 0), family=family, dualstack_ipv6=both, backlog=socket.SOMAXCONN
    )


def _bind_address(coordinator: Any) -> str | None:
    """A loopback coordinator listens only there. Others get None, which is every interface."""
    if coordinator is None:
        return None
    host, _, port = str(coordinator).rpartition(":")
    if not (isinstance(coordinator, str) and host and port.isdecimal() and 0 < int(port) < 65536):
        raise RefusalError(f"the coordinator must be host:port, not {coordinator!r}.")
    try:
        loopback = ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        loopback = host == "localhost"
    return coordinator if loopback else None


def joined() -> bool:
    """Whether this process is one of several."""
    return jax.distributed.is_initialized() and jax.process_count() > 1


def store() -> Any:
    """The coordinator's store of keys and values. JAX has no public name for it."""
    return global_state.client


def own_host() -> str:
    """This host's address on the way to the coordinator, and so loopback if that is on loopback."""
    host = _host(str(global_state.coordinator_address))
    found = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
    family, kind, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # It sends nothing, and only picks the route.
        own = probe.getsockname()[0]
    return f"[{own}]" if ":" in own else own


def from_all(value: int) -> list[int]:
    """Gathers one value below 2^64 from each process, in the order of their ids."""
    if not joined():
        return [value]
    watch.count_joint_call()
    halves = multihost_utils.process_allgather(np.array(divmod(value, 2**32), np.uint32))
    return [high << 32 | low for high, low in halves.tolist()]


def from_first(data: bytes) -> bytes:
    """Broadcasts the bytes of process 0."""
    if not joined():
        return data
    size = from_all(len(data))[0]
    # Each shape is compiled, so there are only a few.
    own = np.frombuffer(data[:size].ljust(max(1 << size.bit_length(), 4096)), np.uint8)
    return multihost_utils.process_allgather(own)[0, :size].tobytes()


def on_first[T](action: Callable[[], T]) -> T | None:
    """Runs `action` in process 0 only. The others get None, or raise the same refusal."""
    result, refusal = None, ""
    try:
        result = action() if jax.process_index() == 0 else None
    except RefusalError as error:
        refusal = str(error)
    if refusal := from_first(refusal.encode(errors="replace")).decode():
        raise RefusalError(refusal)
    return result


def require_same(what: str, description: bytes) -> None:
    """Refuses unless all processes give the same description of `what`.

    Processes that disagree would hang in a collective, or mix their answers.
    """
    digests = from_all(int.from_bytes(hashlib.sha256(description).digest()[:8]))
    if others := [i for i, digest in enumerate(digests) if digest != digests[0]]:
        raise RefusalError(f"process {others[0]} was given other {what} than process 0")


def place[T](tree: T, sharding: NamedSharding) -> T:
    """Turns NumPy arrays, of which every process has a full copy, into arguments of a program.

    With one process they are returned as they are, since the program's call copies them itself.
    """
    if sharding.is_fully_addressable:
        return tree
    return jax.tree.map(
        lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), tree
    )


def fetch(x: Shaped[Array | np.ndarray, "..."]) -> Shaped[np.ndarray, "..."]:
    """Copies all of a sharded array to the host of every process that holds a part of it."""
    if isinstance(x, np.ndarray) or x.is_fully_addressable:
        return np.asarray(x)
    return multihost_utils.process_allgather(x, tiled=True)
