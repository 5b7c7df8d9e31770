"""Importing this makes Triton's interpreter several times as quick, and makes it round as a GPU does."""

import dataclasses

import torch
import triton.language as tl
from triton.runtime import interpreter

builder, patched = interpreter.interpreter_builder, set()
patch, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
convert, dot = interpreter._convert_float, builder.create_dot
dtype_of, dtypes = interpreter._get_np_dtype, {}


def patch_once(function):
    """It would patch its whole language anew for each call of a helper."""
    if (kind := "tl" in function.__globals__) not in patched:
        patched.add(kind)
        return patch(function)


def wide_dot(a, b, total, *rest):
    """NumPy's float32 products depend on a row's place in the matrix."""
    if a.dtype.is_fp8():
        return dot(a, b, total, *rest)
    return dataclasses.replace(total, data=(a.data.astype(float) @ b.data + total.data).astype(total.data.dtype))


def fp8_by_torch(data, source, target, rounding):
    """Its own rounding loses a carry, and its NaN."""
    if (source, target) == (tl.float32, tl.float8e4nv):
        return torch.tensor(data).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
    if source == tl.float8e4nv and target in (tl.float16, tl.float32):
        return torch.tensor(data).view(torch.float8_e4m3fn).float().numpy().astype(f"f{target.itemsize}")
    return convert(data, source, target, rounding)


def cached_dtype(kind):
    """It would build its table of types for each look."""
    key = str(kind.scalar)
    if key not in dtypes:
        dtypes[key] = dtype_of(kind)
    return dtypes[key]


# These checks for overflow are computed and never raised.
builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
builder.create_dot, interpreter._patch_lang, interpreter._convert_float = wide_dot, patch_once, fp8_by_torch
interpreter._get_np_dtype = cached_dtype
interpreter.GridExecutor.__call__ = lambda *args, **kwargs: patched.clear() or launch(*args, **kwargs)
