"""`dsa-jax info`."""

import collections
from typing import Annotated

from dsa_jax.cli.flags import MODEL, EngineFlags, with_flag_groups


@with_flag_groups
def info(*, model: Annotated[str | None, MODEL] = None, engine: EngineFlags) -> None:
    """Show the device and its kernels, and what a model would need, without loading weights."""
    import jax

    from dsa_jax.engine.sizing import choose_pages, footprint
    from dsa_jax.options import resolve_options
    from dsa_jax.pallas_kernels import dispatch
    from dsa_jax.pallas_kernels.attention import attention_obstacle
    from dsa_jax.sharding.memory import format_bytes, free_bytes

    def show(name: str, value: str) -> None:
        print(f"{name:<10} {value}")

    if model is None and engine != EngineFlags():
        raise ValueError("these options describe a model: add --model")
    options = None if model is None else resolve_options(model, **engine.keywords())
    device = dispatch.default_device()
    show("jax", jax.__version__)
    show("device", f"{device.device_kind}, {format_bytes(free_bytes(device))} free")
    obstacle = options and attention_obstacle(options.dtype, options.config.head_dim)
    if dispatch.hopper_card() is None:
        obstacle = "it needs a Hopper GPU"
    show("kernels", f"XLA (not Mosaic: {obstacle})" if obstacle else "Mosaic")
    if options is None:
        return
    config, limits, sparse = options.config, options.limits, options.sparse
    show(
        "model",
        f"{config.model_type}, {config.layers} layers, {config.heads}/{config.kv_heads} heads of "
        f"{config.head_dim}, vocabulary {config.vocab:,}, {config.max_positions:,} positions",
    )
    if sparse is not None:
        roles = collections.Counter(sparse.layer_roles(config.layers))
        show("sparse", f"top_k {sparse.top_k}; " + ", ".join(f"{n} {r}" for r, n in roles.items()))
    needs = footprint(config, sparse, options.dtype, limits)
    show("weights", f"{format_bytes(needs.weights)} in {options.dtype}")
    show("workspace", format_bytes(needs.workspace))
    pages = choose_pages(needs, limits, engine.num_pages, device)
    tokens = pages * limits.page_size
    show("cache", f"{format_bytes(pages * needs.page)}: {pages:,} pages, {tokens:,} tokens")
