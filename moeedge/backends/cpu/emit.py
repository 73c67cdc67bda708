"""A small language for writing kernels. Running a kernel's Python code emits LLVM IR.

A `for` over `range` is unrolled, and a `for` over `loop` is a loop in the kernel. An `if` is decided while
the IR is emitted, and a `with when(...)` is decided while the kernel runs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, ParamSpec, TypeAlias

from llvmlite import ir

Type: TypeAlias = Any
Operand: TypeAlias = "Value | int | float"
Index: TypeAlias = "Value | int"
P = ParamSpec("P")

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32, VOID, ADDRESS = ir.HalfType(), ir.FloatType(), ir.VoidType(), ir.PointerType()

CACHE_LINE = 64

_builder: ContextVar[ir.IRBuilder] = ContextVar("builder")
builder = _builder.get


def vector(element: Type, lanes: int) -> Type:
    return element if lanes == 1 else ir.VectorType(element, lanes)


def _bits(element: Type) -> int:
    return int({F16: 16, F32: 32}.get(element) or element.width)


def _arithmetic(on_ints: str, on_floats: str = "", swap: bool = False) -> Callable[[Value, Operand], Value]:
    def operator(self: Value, other: Operand) -> Value:
        left, right = _alike(other, self) if swap else _alike(self, other)
        return Value(getattr(builder(), on_floats if self.element == F32 else on_ints)(left.ir, right.ir))

    return operator


def _comparison(symbol: str) -> Callable[[Value, Operand], Value]:
    def operator(self: Value, other: Operand) -> Value:
        left, right = _alike(self, other)
        compare = builder().fcmp_ordered if self.element == F32 else builder().icmp_signed
        return Value(compare(symbol, left.ir, right.ir))

    return operator


class Value:
    """A scalar or a vector. `//` and `%` are for integers that are not negative."""

    def __init__(self, node: Any) -> None:
        self.ir = node
        self.lanes: int = getattr(node.type, "count", 1)
        self.element: Type = getattr(node.type, "element", node.type)

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", swap=True)
    __truediv__, __rtruediv__ = _arithmetic("", "fdiv"), _arithmetic("", "fdiv", swap=True)
    __floordiv__, __mod__ = _arithmetic("udiv"), _arithmetic("urem")
    __and__, __or__, __xor__ = _arithmetic("and_"), _arithmetic("or_"), _arithmetic("xor")
    __lshift__, __rshift__, shift_signed = _arithmetic("shl"), _arithmetic("lshr"), _arithmetic("ashr")
    __lt__, __le__, __gt__, __ge__, equals = map(_comparison, ("<", "<=", ">", ">=", "=="))

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known while emitting: use `when` or `select`")

    def to(self, element: Type) -> Value:
        """Converts each lane, keeping its sign."""
        wider = _bits(element) > _bits(self.element)
        if self.element in (F16, F32):
            convert = builder().fpext if wider else builder().fptrunc
        elif element == F32:
            convert = builder().sitofp
        else:
            convert = builder().sext if wider else builder().trunc
        return Value(convert(self.ir, vector(element, self.lanes)))

    def view(self, element: Type) -> Value:
        """Returns the same bits as lanes of another type."""
        lanes = self.lanes * _bits(self.element) // _bits(element)
        return Value(builder().bitcast(self.ir, vector(element, lanes)))

    def pick(self, lanes: Iterable[int]) -> Value:
        """Returns these lanes, in this order. A scalar has one lane."""
        order = list(lanes)
        source = self.ir
        if self.lanes == 1:
            source = builder().insert_element(ir.VectorType(self.element, 1)(ir.Undefined), source, I32(0))
        if len(order) == 1:
            return Value(builder().extract_element(source, I32(order[0])))
        return Value(builder().shuffle_vector(source, source, ir.VectorType(I32, len(order))(order)))

    def splat(self, lanes: int) -> Value:
        return self if self.lanes == lanes else self.pick([0] * lanes)

    def fold(self, combine: Callable[[Value, Value], Value] = __add__, lanes: int = 1) -> Value:
        """Reduces the vector to this many lanes, by combining its two halves repeatedly."""
        if self.lanes == lanes:
            return self
        half = self.lanes // 2
        return combine(self.pick(range(half)), self.pick(range(half, self.lanes))).fold(combine, lanes)


def constant(number: float | Sequence[float], element: Type = I64, lanes: int = 1) -> Value:
    numbers = list(number) if isinstance(number, Sequence) else [number] * lanes
    nodes = [element(float(each) if element == F32 else each) for each in numbers]
    return Value(nodes[0] if len(nodes) == 1 else ir.VectorType(element, len(nodes))(nodes))


def as_value(operand: Operand, element: Type = I64) -> Value:
    return operand if isinstance(operand, Value) else constant(operand, element)


def _alike(*operands: Operand) -> list[Value]:
    """Converts Python's numbers to the other operands' type, and broadcasts scalars to their lanes."""
    values = [operand for operand in operands if isinstance(operand, Value)] or [constant(0)]
    element, lanes = values[0].element, max(value.lanes for value in values)
    return [x.splat(lanes) if isinstance(x, Value) else constant(x, element, lanes) for x in operands]


def select(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    return Value(builder().select(condition.ir, *(value.ir for value in _alike(if_true, if_false))))


def maximum(left: Value, right: Operand) -> Value:
    return select(left > right, left, right)


def minimum(left: Value, right: Operand) -> Value:
    return select(left < right, left, right)


def ceil_div(count: Value, size: Index) -> Value:
    return (count + (size - 1)) // size


def intrinsic(name: str, result: Type, *arguments: Any) -> Any:
    module = builder().module
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder().call(module.globals.get(name) or ir.Function(module, signature, name), arguments)


def call(address: Value, result: Type, *arguments: Value | Pointer | int) -> Any:
    """Calls the C function at this address."""
    nodes = [(constant(each) if isinstance(each, int) else each).ir for each in arguments]
    signature = ir.FunctionType(result, [node.type for node in nodes])
    return builder().call(builder().inttoptr(address.ir, signature.as_pointer()), nodes)


def _float_intrinsic(name: str, *operands: Operand) -> Value:
    values = _alike(*operands)
    suffix = "f32" if values[0].lanes == 1 else f"v{values[0].lanes}f32"
    return Value(intrinsic(f"llvm.{name}.{suffix}", values[0].ir.type, *(value.ir for value in values)))


def fma(left: Operand, right: Operand, addend: Operand) -> Value:
    return _float_intrinsic("fmuladd", left, right, addend)


def sqrt(x: Value) -> Value:
    return _float_intrinsic("sqrt", x)


class Pointer:
    """An address that is indexed in elements. Storing a vector fills as many elements as it has lanes."""

    def __init__(self, node: Any, element: Type) -> None:
        self.ir, self.element = node, element

    def __add__(self, index: Index) -> Pointer:
        return Pointer(builder().gep(self.ir, [as_value(index).ir], source_etype=self.element), self.element)

    def __getitem__(self, index: Index) -> Value:
        return self.load(index, 1)

    def __setitem__(self, index: Index, value: Operand) -> None:
        builder().store(as_value(value, self.element).ir, (self + index).ir, align=1)

    def load(self, index: Index, lanes: int) -> Value:
        return Value(builder().load((self + index).ir, typ=vector(self.element, lanes), align=1))

    def view(self, element: Type) -> Pointer:
        return Pointer(self.ir, element)

    @property
    def address(self) -> Value:
        return Value(builder().ptrtoint(self.ir, I64))

    def acquire(self) -> Value:
        """Loads what another thread has released. All that it wrote before that is then visible too."""
        return Value(builder().load_atomic(self.ir, "acquire", _bits(self.element) // 8, typ=self.element))

    def release(self, value: Operand) -> None:
        node, size = as_value(value, self.element).ir, _bits(self.element) // 8
        # The builder's own `store_atomic` takes only typed pointers.
        builder()._insert(ir.StoreAtomicInstr(builder().block, node, self.ir, "release", size))

    def add_atomically(self, amount: Operand) -> Value:
        """Returns the old value."""
        return Value(builder().atomic_rmw("add", self.ir, as_value(amount, self.element).ir, "acq_rel"))

    def prefetch(self, count: Index = 1) -> None:
        """Starts fetching the cache lines of this many elements."""
        per_line = 8 * CACHE_LINE // _bits(self.element)
        for at in range(0, count, per_line) if isinstance(count, int) else loop(count, step=per_line):
            intrinsic("llvm.prefetch.p0", VOID, (self + at).ir, I32(0), I32(3), I32(1))  # To read, into L1.


def select_pointer(condition: Value, if_true: Pointer, if_false: Pointer) -> Pointer:
    return Pointer(builder().select(condition.ir, if_true.ir, if_false.ir), if_true.element)


class Variable:
    """A value that changes inside a loop or a branch."""

    def __init__(self, initial: Operand) -> None:
        first = as_value(initial)
        with builder().goto_entry_block():
            self._slot = builder().alloca(first.ir.type)
        self._type = first.ir.type
        self.value = first

    @property
    def value(self) -> Value:
        return Value(builder().load(self._slot, typ=self._type))

    @value.setter
    def value(self, value: Value) -> None:
        builder().store(value.ir, self._slot)


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with builder().if_then(condition.ir):
        yield


@contextmanager
def while_loop(condition: Callable[[], Value]) -> Iterator[None]:
    test, body, after = (builder().append_basic_block() for _ in range(3))
    builder().branch(test)
    builder().position_at_end(test)
    builder().cbranch(condition().ir, body, after)
    builder().position_at_end(body)
    yield
    builder().branch(test)
    builder().position_at_end(after)


def loop(stop: Index, start: Index = 0, step: Index = 1) -> Iterator[Value]:
    index = Variable(start)
    with while_loop(lambda: index.value < stop):
        current = index.value
        yield current
        index.value = current + step


def vector_loop(count: Value, lanes: int) -> Iterator[tuple[Value, int]]:
    """Yields (index, lanes) for the whole vectors in `count` elements, and then for each remaining one."""
    whole = count // lanes * lanes
    yield from ((index, lanes) for index in loop(whole, step=lanes))
    yield from ((index, 1) for index in loop(count, start=whole))


def rounded_up_to(count: Value, sizes: Sequence[int]) -> Iterator[int]:
    """Emits the body once for each size, and runs the smallest that covers `count`."""
    for smaller, size in zip([0, *sizes], sizes, strict=False):
        with when((count > smaller) & (count <= size)):
            yield size


@contextmanager
def define(module: ir.Module, name: str, result: Type, parameters: Sequence[Type]) -> Iterator[Any]:
    function = ir.Function(module, ir.FunctionType(result, parameters), name)
    function.attributes.add("nounwind")
    entry, body = function.append_basic_block(), function.append_basic_block()
    ir.IRBuilder(entry).branch(body)  # The entry block is kept for variables.
    outer = _builder.set(ir.IRBuilder(body))
    try:
        yield function
        if result == VOID:
            builder().ret_void()
    finally:
        _builder.reset(outer)


def subroutine(body: Callable[P, None]) -> Callable[P, None]:
    """Emits the body as a function, once for each set of plain Python arguments, and emits calls to it."""

    @wraps(body)
    def emit_call(*arguments: Any) -> None:
        module = builder().module
        passed = [x for x in arguments if isinstance(x, Value | Pointer)]
        name = ".".join([body.__name__, *(str(x) for x in arguments if x not in passed)])
        if name not in module.globals:
            with define(module, name, VOID, [x.ir.type for x in passed]) as function:
                function.linkage = "internal"
                nodes = iter(function.args)
                body(*(_received(x, next(nodes)) if x in passed else x for x in arguments))  # type: ignore[arg-type,call-arg]
        builder().call(module.globals[name], [x.ir for x in passed])

    return emit_call  # type: ignore[return-value]


def _received(argument: Value | Pointer, node: Any) -> Value | Pointer:
    return Pointer(node, argument.element) if isinstance(argument, Pointer) else Value(node)
