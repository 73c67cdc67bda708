"""`moeedge.plan`"""

from __future__ import annotations

import logging
from numbers import Real

from msgspec import Struct

from moeedge.arguments import AnyPath, as_path
from moeedge.backends.experts.budget import MemoryLimits
from moeedge.device.limits import default_threads
from moeedge.device.target import find_target, known_targets
from moeedge.errors import explaining_os_errors
from moeedge.loading import choose_context
from moeedge.measure.expected_speed import Host
from moeedge.measure.plan import Fit, Planner, count_parameters
from moeedge.model.architecture import read_config, read_spec
from moeedge.model.hub import is_hub_name
from moeedge.model.schemes import Scheme, read_scheme
from moeedge.model.spec import Spec
from moeedge.quant.costs import (
    checkpoint_bytes,
    core_seconds,
    expected_manifest,
    quantiser_disk,
    streaming_disk,
)
from moeedge.quant.settings import QuantSettings
from moeedge.runtime.settings import check_range, parse_size
from moeedge.sources import find_config, find_manifest

logger = logging.getLogger(__name__)


class Preparation(Struct):
    """What it takes to quantise a checkpoint with the default settings. The time is a projection."""

    download_bytes: int
    disk_bytes: int
    streamed_disk_bytes: int
    streamed_download_bytes: int
    cores: int
    seconds: float


class Projection(Struct):
    """The result of `plan`.

    Attributes:
        parameters: The total number of parameters.
        active_parameters: The number of parameters that one token uses.
        quantised_bytes: The size of the quantised model. For a checkpoint, it assumes the default settings.
        context: The context length that the plan is for, in tokens.
        cache_bytes: The size of the KV cache at that length. It is INT8 for a CPU target, and else FP16.
        targets: For each target, whether the model fits, the memory that it needs, its projected speed,
            and the `best` size that fits.
        preparation: For a checkpoint: the download, the disk and the time that quantising it takes.
    """

    parameters: int
    active_parameters: int
    quantised_bytes: int
    context: int
    cache_bytes: int
    targets: list[Fit]
    preparation: Preparation | None


@explaining_os_errors()
def plan(
    model: AnyPath,
    *,
    target: AnyPath | None = None,
    context: int | None = None,
    memory: str | int | None = None,
    reserve: str | int | None = None,
    refill: float | None = None,
    host_memory: str | int | None = None,
    host_bandwidth: float | None = None,
) -> Projection:
    """Estimates whether a model fits a device, and how fast it could run. Only its config is read.

    Args:
        model: A bundle, a quantised model, a checkpoint's folder or a Hugging Face name.
        target: The device, as a name such as "orin" or as a .toml file. The default is all known targets.
        context: The context length in tokens. The default is the model's own, up to 16,384.
        memory: A memory limit, in bytes or as text such as "4GiB". It can only lower the device's memory.
        reserve: Memory to leave for the device's other work, in the same form.
        refill: How fast experts that are not in memory can be loaded, in GB/s. The default is 2 from a
            disk, and 10 from the host to a discrete GPU.
        host_memory: The memory of the machine around a discrete GPU. The default is 32 GiB.
        host_bandwidth: How fast its CPU reads that memory, in GB/s. The default is 60.

    Returns:
        The model's sizes, and one entry for each target.

    Raises:
        MoeEdgeError: If an argument is wrong, or the model is not supported.
    """
    name = as_path("model", model)
    budget = None if memory is None else parse_size(memory)
    reserved = 0 if reserve is None else parse_size(reserve)
    if refill is not None:
        check_range("refill", refill, Real, 0.001, 10_000)
    host = Host() if host_memory is None else Host(parse_size(host_memory))
    if host_bandwidth is not None:
        check_range("host_bandwidth", host_bandwidth, Real, 0.001, 10_000)
        host = host._replace(bandwidth_gb_per_s=host_bandwidth)
    targets = known_targets().values() if target is None else [find_target(as_path("target", target))]
    manifest, preparation = find_manifest(name), None
    if not manifest:
        config = read_config(find_config(name))
        spec, scheme = read_spec(config), read_scheme(config)
        manifest = expected_manifest(spec, scheme, QuantSettings())
        preparation = _preparation(spec, scheme, is_remote=is_hub_name(name))
    spec = manifest.spec
    limits = MemoryLimits(choose_context(spec.max_positions, context), context is None, budget, reserved)
    planner = Planner(manifest, limits)
    fits = [planner.fit(each, refill, host) for each in targets]
    if smaller := [fit.target for fit in fits if budget and fit.available_bytes != budget]:
        logger.warning(
            f"--memory is more than {', '.join(smaller)} can give, so the device's own memory is used there."
        )
    total, active = count_parameters(spec)
    cache_bytes = planner.cache_bytes(None if target is None else next(iter(targets)))
    return Projection(total, active, planner.quantised_bytes, limits.context, cache_bytes, fits, preparation)


def _preparation(spec: Spec, scheme: Scheme | None, *, is_remote: bool) -> Preparation:
    settings, cores = QuantSettings(), default_threads()
    download, own = checkpoint_bytes(spec, scheme) * is_remote, quantiser_disk(spec, scheme, settings)
    return Preparation(
        download_bytes=download,
        disk_bytes=own + download,
        streamed_disk_bytes=own + streaming_disk(spec, scheme) * is_remote,
        streamed_download_bytes=download * (1 if settings.keeps_codes(scheme) else 2),
        cores=cores,
        seconds=core_seconds(spec, scheme, settings) / cores,
    )
