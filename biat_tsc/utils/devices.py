"""Device and cluster initialization, host synchronization, numeric precision and sharding."""

import contextlib
import functools
import itertools
import os
import re
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from biat_tsc.utils.cache import make_cache_directory
from biat_tsc.utils.errors import UserError

DRIVER_FILES = ("/dev/nvidia0", "/dev/nvidiactl", "/dev/dxg")  # JAX probes these.
DETERMINISM_FLAG = "--xla_gpu_exclude_nondeterministic_ops"
BARRIER_TIMEOUT_MS = 24 * 3600 * 1000
COORDINATOR_VARIABLES = ("BIAT_TSC_COORDINATOR", "BIAT_TSC_NUM_PROCESSES", "BIAT_TSC_PROCESS_ID")
# JAX detects a Slurm job only if all of these are set.
SLURM_VARIABLES: tuple[str, ...] = ("SLURM_JOB_ID", "SLURM_STEP_NODELIST", "SLURM_NTASKS")
SLURM_VARIABLES += ("SLURM_PROCID", "SLURM_LOCALID")

_barrier_ids = itertools.count()


def is_gpu_expected() -> bool:
    """Whether JAX_PLATFORMS requests a GPU, or a GPU driver and JAX's CUDA plugin are present."""
    if platforms := jax.config.values["jax_platforms"]:
        return platforms.startswith(("cuda", "gpu"))
    return (
        os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")
        and any(Path(file).exists() for file in DRIVER_FILES)
        and any("cuda" in plugin.name for plugin in metadata.entry_points(group="jax_plugins"))
    )


def enable_determinism() -> None:
    """Fixes the order of GPU reductions, so that resuming is exact. Call before XLA starts."""
    if DETERMINISM_FLAG not in (flags := os.environ.get("XLA_FLAGS", "")):
        os.environ["XLA_FLAGS"] = f"{DETERMINISM_FLAG}=true {flags}"


def emulates_bfloat16(device: Any) -> bool:
    """True before Ampere, as on the T4 and V100. AMD's compute capabilities are not numeric."""
    major = getattr(device, "compute_capability", "").partition(".")[0]
    return major.isdecimal() and int(major) < 8


def enable_compilation_cache() -> None:
    """Enables JAX's persistent compilation cache, unless the user has configured one.

    It stays off on multiple hosts. Only process 0 would fill its cache, and after a cache hit the
    others would wait indefinitely for its shard of the autotuning results.
    """
    if jax.config.values["jax_compilation_cache_dir"] is not None or jax.process_count() > 1:
        return
    with contextlib.suppress(UserError):  # The cache is optional.
        if os.access(directory := make_cache_directory("compiled"), os.W_OK):
            jax.config.update("jax_compilation_cache_dir", str(directory))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def initialize_devices() -> None:
    """Joins the cluster that the environment describes, if any. Call before any JAX computation.

    Raises:
        UserError: If the cluster variables are invalid, or an expected GPU fails to initialize.
    """
    if needs_gpu := is_gpu_expected():
        enable_determinism()
    if not jax.distributed.is_initialized():
        join_cluster()
        sync_hosts("start")
    if needs_gpu and is_cpu_backend():  # JAX only logs a plugin's failure.
        raise UserError(
            "JAX could not start the GPU. The `cuda` extra needs driver 580 and a Turing GPU or "
            "later; for older ones install `cuda12` instead. To train on the CPU, set "
            "JAX_PLATFORMS=cpu."
        )
    enable_compilation_cache()


def is_leader() -> bool:
    """Whether this is process 0, which writes all outputs."""
    return jax.process_index() == 0


def sync_hosts(barrier_name: str) -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(barrier_name)


def is_equal_across_hosts(value: int) -> bool:
    return jax.process_count() == 1 or len(set(multihost_utils.process_allgather(value))) == 1


@contextlib.contextmanager
def run_on_leader_first() -> Iterator[None]:
    """Blocks the other hosts until the leader has left the `with` block, which may take hours."""
    if not is_leader():
        _wait_at_barrier()
    yield
    if is_leader() and jax.process_count() > 1:
        _wait_at_barrier()


def _wait_at_barrier() -> None:
    """Uses the coordination service, since a device collective would time out."""
    from orbax.checkpoint.multihost import get_barrier_sync_fn

    get_barrier_sync_fn()(key=f"biat_tsc-{next(_barrier_ids)}", timeout_ms=BARRIER_TIMEOUT_MS)


def is_cpu_backend() -> bool:
    return jax.default_backend() == "cpu"


def select_compute_dtype(precision: str, fast_on_cpu: bool = False) -> Any:
    """Returns the compute dtype. On an accelerator it also sets the highest matmul precision.

    Args:
        precision: `float32`, `bfloat16`, or `auto` for bfloat16 where the hardware supports it.
        fast_on_cpu: Whether the workload is matmul-bound. Only then is bfloat16 faster on a CPU.
    """
    if is_cpu_backend():
        use_bfloat16 = fast_on_cpu and _cpu_has_bfloat16()
    else:
        use_bfloat16 = not any(map(emulates_bfloat16, jax.devices()))
        # By default a GPU rounds float32 operands to TF32, and a TPU to bfloat16.
        if jax.config.values["jax_default_matmul_precision"] is None:
            jax.config.update("jax_default_matmul_precision", "highest")
    default = "bfloat16" if use_bfloat16 else "float32"
    return jnp.dtype(default if precision == "auto" else precision)


@functools.cache
def _cpu_has_bfloat16() -> bool:
    info = Path("/proc/cpuinfo")
    return info.exists() and "avx512_bf16" in info.read_text()


@functools.cache
def get_replicated_sharding() -> NamedSharding:
    return NamedSharding(Mesh(jax.devices(), "data"), PartitionSpec())


@functools.cache
def get_batch_sharding(local: bool = False) -> NamedSharding:
    """Shards axis 0 across all devices, or across this host's if `local`."""
    mesh = Mesh(jax.local_devices() if local else jax.devices(), "data")
    return NamedSharding(mesh, PartitionSpec("data"))


def replicate(tree: Any) -> Any:
    """Copies a pytree of arrays, which must be equal on all hosts, to every device."""

    def replicate_array(x: np.ndarray) -> jax.Array:
        sharding = get_replicated_sharding()
        if isinstance(x, jax.Array) and x.sharding == sharding:
            return x
        # A copy, since the train step donates its state and a CPU device would alias the buffer.
        return jax.make_array_from_callback(x.shape, sharding, lambda _: np.array(x))

    return jax.tree.map(replicate_array, tree)


def shard_batch(read: Callable[[np.ndarray], np.ndarray], indices: np.ndarray) -> jax.Array:
    """Returns `read(indices)`, sharded on axis 0. Each host reads only its own shards."""
    shape = (len(indices), *read(indices[:0]).shape[1:])
    return jax.make_array_from_callback(
        shape, get_batch_sharding(), lambda slices: read(indices[cast(Any, slices)[0]])
    )


def round_up_to_device_count(size: int) -> int:
    return size + -size % jax.device_count()


def describe_devices() -> dict[str, Any]:
    kind = jax.devices()[0].device_kind
    return {"kind": kind, "count": jax.device_count(), "hosts": jax.process_count()}


def join_cluster() -> None:
    """Initializes `jax.distributed` if the environment requests a cluster."""
    distributed = os.environ.get("BIAT_TSC_DISTRIBUTED") or "0"
    if any(map(os.environ.get, COORDINATOR_VARIABLES)):
        address, process_count, process_id = _read_coordinator_variables()
        jax.distributed.initialize(
            address,
            process_count,
            process_id,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
    elif distributed == "1":
        _join_detected_cluster()
    elif distributed != "0":
        raise UserError(f"BIAT_TSC_DISTRIBUTED must be 1 or 0, not {distributed!r}.")
    elif jax.process_count() > 1:
        raise UserError("This host is part of a pod: set BIAT_TSC_DISTRIBUTED=1 on every host.")


def _read_coordinator_variables() -> tuple[str, int, int]:
    if missing := _list_unset_variables(COORDINATOR_VARIABLES):
        raise UserError(
            f"Set all of {', '.join(COORDINATOR_VARIABLES)}, or none. Not set: {missing}."
        )
    address, process_count, process_id = (os.environ[name] for name in COORDINATOR_VARIABLES)
    if not (match := re.fullmatch(r"\S+:([0-9]+)", address)) or not 0 < int(match[1]) < 2**16:
        raise UserError(f"BIAT_TSC_COORDINATOR must be HOST:PORT, not {address!r}.")
    if not process_count.isdecimal() or int(process_count) < 1:
        raise UserError(
            f"BIAT_TSC_NUM_PROCESSES must be a positive integer, not {process_count!r}."
        )
    if not process_id.isdecimal() or int(process_id) >= int(process_count):
        raise UserError(
            f"BIAT_TSC_PROCESS_ID must be from 0 to {int(process_count) - 1}, not {process_id!r}."
        )
    return address, int(process_count), int(process_id)


def _join_detected_cluster() -> None:
    try:
        jax.distributed.initialize()
    except (ValueError, LookupError) as error:  # JAX's detectors parse variables unchecked.
        remedy = f"Unset it to run on one host, or set {', '.join(COORDINATOR_VARIABLES)}."
        missing = _list_unset_variables(SLURM_VARIABLES)
        if missing and any(map(os.environ.get, SLURM_VARIABLES)):
            remedy = f"Under Slurm, start the command with srun. Not set: {missing}."
        raise UserError(
            f"BIAT_TSC_DISTRIBUTED=1, but JAX detected no valid cluster ({error}). {remedy}"
        ) from error


def _list_unset_variables(names: tuple[str, ...]) -> str:
    return ", ".join(name for name in names if not os.environ.get(name))
