"""Triton's interpreter, with twins for inline PTX and with short cuts for its commonest operations."""

import dataclasses
import functools
import operator

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from twins import find_twin, native

_builder = interpreter.interpreter_builder
_unwrap = tl.core._unwrap_if_constexpr
_OPERATORS = {
    **{
        f"__{name}__": getattr(operator, f"__{name}__")
        for name in [
            "sub",
            "mul",
            "truediv",
            "and",
            "or",
            "xor",
            "lshift",
            "rshift",
            "lt",
            "le",
            "gt",
            "ge",
            "eq",
            "ne",
        ]
    },
    "__rmul__": operator.mul,
    "__mod__": np.fmod,  # Triton divides as C does.
    "__floordiv__": lambda x, y: (x - np.fmod(x, y)) // y,
}
short_cuts = True
_TYPES = {"float32": tl.float32, "float16": tl.float16, "int64": tl.int64, "int32": tl.int32, "int8": tl.int8}
_NUMPY = {"int32": np.int32, "fp32": np.float32}


def interpret_programs(function, values, constants, grid, programs):
    _patch_language()
    arguments = dict(constants)
    for name, (value, kind) in values.items():
        dtype = tl.int32 if kind == "scalar" else tl.pointer_type(_TYPES[kind])
        data = np.array([value], np.int32 if kind == "scalar" else np.uint64)
        arguments[name] = tl.tensor(interpreter.TensorHandle(data, dtype), dtype)
    _builder.set_grid_dim(*grid)
    with np.errstate(all="ignore"):
        for program in programs:
            _builder.set_grid_idx(*program)
            function(**arguments)


def _broadcast(*arrays):
    """It is several times as fast as numpy's own."""
    shape = np.broadcast(*arrays).shape if arrays else ()
    return [x if x.shape == shape else np.full(shape, x) for x in arrays]


def _inline_asm(asm, constraints, args, dtype, is_pure, pack):
    inputs = [x.handle.data if type(x) is tl.tensor else np.int32(_unwrap(x)) for x in args]
    kinds = dtype if isinstance(dtype, tuple) else (dtype,)
    outputs = [
        _like(_template(kind.name, len(data)), np.ascontiguousarray(data).view(_NUMPY[kind.name]))
        for data, kind in zip(find_twin(_unwrap(asm))(*_broadcast(*inputs)), kinds, strict=True)
    ]
    return tuple(outputs) if isinstance(dtype, tuple) else outputs[0]


@functools.cache
def _template(kind, threads):
    return tl.tensor(None, tl.block_type(tl.dtype(kind), [threads]) if threads > 1 else tl.dtype(kind))


def _like(template, data):
    tensor, handle = object.__new__(tl.tensor), object.__new__(interpreter.TensorHandle)
    handle.data, handle.dtype, handle.attr = data, template.dtype, {}
    tensor.__dict__ = {**template.__dict__, "handle": handle}
    return tensor


def _signature(x):
    if type(x) is tl.tensor:
        return x.dtype.name, x.handle.data.shape, x.type is x.dtype
    return (type(x), abs(x) < 1 << 31) if type(x) in (int, float) else str(x)


def _with_values(x):
    return _signature(x) if type(x) is tl.tensor else x


def _short_cut(usual, plain, signature=_signature):
    """Triton spends most of its time working out types. So it sees only the first call with each of them.

    Later ones use numpy directly, if that gave Triton's type, shape and bits the first time.
    """
    templates = {}

    def call(*arguments, **named):
        arguments = [x.value if type(x) is tl.constexpr else x for x in arguments]
        key = *map(signature, arguments), *named.values()
        if (template := templates.get(key, False)) and short_cuts:
            return _like(template[0], plain(*arguments, **named))
        result = usual(*arguments, **named)
        if template is False:
            both = plain(*arguments, **named), result.handle.data
            templates[key] = [result] if len({(x.dtype, x.shape, x.tobytes()) for x in both}) == 1 else None
        return result

    return call


def _data(x):
    return x.handle.data if type(x) is tl.tensor else x


def _plain_operator(operation):
    return lambda x, y: operation(x.handle.data, _data(y))


def _plain_add(x, y):
    if type(y) is tl.tensor and y.dtype.is_ptr():
        x, y = y, x
    if not x.dtype.is_ptr():
        return x.handle.data + _data(y)
    size = x.dtype.element_ty.primitive_bitwidth // 8
    return x.handle.data + (np.asarray(_data(y), np.int64) * size).view(np.uint64)


def _plain_cast(x, dtype, bitcast=False):
    kind = _NUMPY.get(dtype.name) or interpreter._get_np_dtype(dtype)
    return x.handle.data.view(kind) if bitcast else x.handle.data.astype(kind)


def _plain_load(pointer, mask=None, other=None, **_):
    at, kind = pointer.handle.data, interpreter._get_np_dtype(pointer.dtype.element_ty)
    mask, other = (
        True if mask is None else _data(mask),
        np.asarray(0 if other is None else _data(other), kind),
    )
    return native.load(*_broadcast(at, np.asarray(mask), other), kind)


def _plain_where(condition, x, y):
    typed = ({float: np.float32, int: np.int32}.get(type(each), _data)(each) for each in (x, y))
    return np.where(_data(condition), *typed)


def _plain_minimum(x, y, propagate_nan=tl.PropagateNan.NONE):
    return (np.fmin if propagate_nan == tl.PropagateNan.NONE else np.minimum)(_data(x), _data(y))


def _plain_reduction(reduce):
    return lambda x, axis=None, keep_dims=False: np.atleast_1d(
        reduce(x.handle.data, axis, keepdims=keep_dims)
    )


def _plain_fma(*terms):
    return native.fma_fp32(*_broadcast(*(np.asarray(_data(x), np.float32) for x in terms)))


def _dot(a, b, sums, *_):
    """In float32, BLAS would give a row other bits in another place. A tensor core does not."""
    products = np.matmul(a.data, b.data, dtype=np.float64).astype(np.float32)
    return interpreter.TensorHandle(products + sums.data, tl.float32)


@functools.cache
def _patch_language():
    """Triton does this at every nested call, which takes most of its time."""
    usual_dtype, dtypes = interpreter._get_np_dtype, {}
    interpreter._get_np_dtype = lambda x: (
        dtypes.get(x.scalar.name) or dtypes.setdefault(x.scalar.name, usual_dtype(x))
    )
    for function in (_inline_asm, tl.standard.cdiv.fn):
        interpreter._patch_lang(function)
    interpreter.InterpretedFunction.__call__ = lambda self, *args, **named: self.rewrite()(*args, **named)
    # Triton computes its checks for integer overflow even when, as here, it does not assert them.
    _builder.options = dataclasses.replace(_builder.options, sanitize_overflow=False)
    tl.inline_asm_elementwise, _builder.create_dot = _inline_asm, _dot
    for name in ("add", "sub", "mul", "floordiv", "mod", "and", "or", "xor", "lshift", "rshift"):
        # The compiler accepts a constant on either side of anything. The interpreter does not.
        operation = getattr(operator, f"__{name}__")
        setattr(tl.constexpr, f"__{name}__", lambda x, y, do=operation: do(x.value, _unwrap(y)))
        setattr(tl.constexpr, f"__r{name}__", lambda x, y, do=operation: do(y, x.value))
    for name, operation in _OPERATORS.items():
        setattr(tl.tensor, name, _short_cut(getattr(tl.tensor, name), _plain_operator(operation)))
    tl.tensor.__add__ = _short_cut(tl.tensor.__add__, _plain_add)
    tl.tensor.to = _short_cut(tl.tensor.to, _plain_cast)
    tl.fma = _short_cut(tl.fma, _plain_fma)
    tl.load, tl.where = _short_cut(tl.load, _plain_load), _short_cut(tl.where, _plain_where)
    tl.arange = _short_cut(tl.arange, functools.partial(np.arange, dtype=np.int32), _with_values)
    tl.minimum = _short_cut(tl.minimum, _plain_minimum)
    tl.sum = _short_cut(
        tl.sum,
        _plain_reduction(lambda x, axis, keepdims: x.sum(axis, x.dtype, keepdims=keepdims)),
        _with_values,
    )
    tl.min = _short_cut(tl.min, _plain_reduction(np.fmin.reduce), _with_values)
