"""Runs `jax_triton.triton_call` on a CPU, through Triton's interpreter.

Triton picks the interpreter when it is imported, so that runs in a process of its own.
"""

import contextlib
import dataclasses
import importlib
import multiprocessing
import os
import types
from concurrent.futures import ProcessPoolExecutor

import jax
import ml_dtypes
import numpy as np

TYPES = {
    "float32": "fp32",
    "float16": "fp16",
    "bfloat16": "bf16",
    "float8_e4m3fn": "fp8e4nv",
    "int32": "i32",
    "uint8": "u8",
}
_buffers = []


@contextlib.contextmanager
def interpreter():
    def triton_call(*, kernel, grid, out_type, name, **arguments):
        given = {name: x for name, x in arguments.items() if name in kernel.arg_names}
        refs = {name: x for name, x in given.items() if isinstance(x, jax.Ref)}
        arrays = {name: x[...] for name, x in given.items() if isinstance(x, jax.Array | jax.Ref)}
        rest = {name: x for name, x in given.items() if name not in arrays}
        shapes, tree = jax.tree.flatten(out_type)
        results = dict(zip((x for x in kernel.arg_names if x not in given), shapes, strict=True))
        written = results | {n: jax.ShapeDtypeStruct.like(arrays[n]) for n in refs}

        def on_host(arrays):
            # What a kernel leaves unwritten reads as NaN or -1.
            blank = {n: np.full(x.size * x.dtype.itemsize, 255, "u1") for n, x in results.items()}
            buffers = {
                n: x.view(results[n].dtype).reshape(results[n].shape) for n, x in blank.items()
            }
            buffers |= {n: np.array(x, order="C") for n, x in arrays.items()}
            where = kernel.fn.__module__, name
            return worker.submit(_run, *where, grid, buffers, rest, list(written)).result()

        found = jax.pure_callback(on_host, written, arrays)
        for own, ref in refs.items():
            ref[...] = found[own]
        return tree.unflatten(found[own] for own in results)

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start) as worker:
        yield triton_call


def _start():
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.runtime import interpreter as inside

    floats = {tl.float32: "f4", tl.float16: "f2"}
    floats |= {tl.bfloat16: ml_dtypes.bfloat16, tl.float8e4nv: ml_dtypes.float8_e4m3fn}
    builder = inside.interpreter_builder
    _skip_needless_work(inside)

    # Its own conversions do not round as a GPU does, and it multiplies bfloat16's bits as integers.
    def convert(data, source, target, rounding=None):
        return data.view(floats[source]).astype("f4").astype(floats[target])

    def dot(a, b, sums, *_):
        a, b = (convert(x.data, x.dtype, tl.float32) for x in (a, b))
        return inside.TensorHandle(a @ b + sums.data, tl.float32)

    def in_bounds(access, mask_at):
        def checked(pointers, *rest):
            used = pointers.data[np.broadcast_to(rest[mask_at].data, pointers.data.shape)]
            assert not used.size or any(
                x.ctypes.data <= used.min() and used.max() < x.ctypes.data + x.nbytes
                for x in _buffers
            ), "an address is out of bounds"
            return access(pointers, *rest)

        return checked

    inside._convert_float, builder.create_dot = convert, dot
    builder.create_masked_load = in_bounds(builder.create_masked_load, 0)
    builder.create_masked_store = in_bounds(builder.create_masked_store, 1)
    np.seterr(all="ignore")

    # It would swap the whole language for its own again at each call, which takes most of a run.
    inside._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    inside._patch_lang = lambda _: inside._LangPatchScope()


def _skip_needless_work(inside):
    """Most of the interpreter's time is overhead on each small integer operation."""
    import triton.language as tl

    # It would repeat each operation in 64 bits, for an assertion that is switched off.
    builder = inside.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    numpy_dtype = inside._get_np_dtype
    inside._get_np_dtype = lambda x: np.dtype("i4") if x is tl.int32 else numpy_dtype(x)

    semantic = inside.interpreter_semantic
    promote = semantic.binary_op_type_checking_impl

    def promote_unless_int32(left, right, *args, **kwargs):
        if isinstance(left, tl.tensor) and left.dtype is tl.int32:
            shape = left.handle.data.shape
            if type(right) is int and abs(right) < 2**31:
                constant = inside.TensorHandle(np.full(shape, right, np.int32), tl.int32)
                return left, tl.tensor(constant, left.type)
            if isinstance(right, tl.tensor) and right.type == left.type:
                return left, right
        return promote(left, right, *args, **kwargs)

    semantic.binary_op_type_checking_impl = promote_unless_int32


def _run(module, name, programs, buffers, rest, written):
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    def pointer(x):
        kind = tl.str_to_ty(f"*{TYPES[x.dtype.name]}", None)
        return tl.tensor(TensorHandle(np.array([x.ctypes.data], np.uint64), kind), kind)

    _buffers[:] = buffers.values()
    kernel = getattr(importlib.import_module(module), name)
    kernel[(programs,)](**{n: pointer(x) for n, x in buffers.items()}, **rest)
    return {own: buffers[own] for own in written}
