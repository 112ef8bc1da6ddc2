"""Integer products and bit counts on `simd` vectors, with the best instructions that the processor has."""

from typing import Any

from llvmlite import ir
from numba.extending import intrinsic

from tensorret.ops.simd import INTS, LANES, call, pick

_BYTES = ir.VectorType(ir.IntType(8), 4 * LANES)
_SHORTS = ir.VectorType(ir.IntType(16), 2 * LANES)


def _has(context: Any, feature: str) -> bool:
    return f"+{feature}" in context.codegen().magic_tuple()[2].split(",")


def _filled(kind: Any, value: int) -> Any:
    return kind([value] * kind.count)


def _dot_pairs(builder: Any, left: Any, right: Any) -> Any:
    """Sums of neighbouring 16-bit products, in the form that LLVM turns into `pmaddwd`."""
    wide = ir.VectorType(ir.IntType(32), 2 * LANES)
    products = builder.mul(builder.sext(left, wide), builder.sext(right, wide))
    return builder.add(*(pick(builder, products, range(side, 2 * LANES, 2)) for side in (0, 1)))


@intrinsic
def dot_bytes(typing: Any, sums: Any, unsigned: Any, signed: Any) -> Any:
    """Add to each lane of `sums` the dot product of that lane's four unsigned and four signed bytes."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if _has(context, "avx512vnni"):
            return call(builder, "llvm.x86.avx512.vpdpbusd.512", INTS.llvm, *values)
        left, right = (builder.bitcast(value, _SHORTS) for value in values[1:])
        eight = _filled(_SHORTS, 8)
        low = builder.and_(left, _filled(_SHORTS, 255)), builder.ashr(builder.shl(right, eight), eight)
        high = builder.lshr(left, eight), builder.ashr(right, eight)
        return builder.add(values[0], builder.add(_dot_pairs(builder, *low), _dot_pairs(builder, *high)))

    return INTS(INTS, INTS, INTS), emit


@intrinsic
def add_bit_counts(typing: Any, sums: Any, first: Any, second: Any, double: Any) -> Any:
    """Add 2^12 times the set bits of `first` and `second`, and twice that for those of `double`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        whole = _has(context, "avx512vpopcntdq") and _has(context, "avx512vnni")
        kind, name = (INTS.llvm, "v16i32") if whole else (_BYTES, "v64i8")
        a, b, c = (call(builder, f"llvm.ctpop.{name}", kind, builder.bitcast(v, kind)) for v in values[1:])
        if whole:
            for counts, weight in ((builder.add(a, b), 1 << 12), (c, 1 << 13)):
                weights = _filled(INTS.llvm, weight)
                values = [call(builder, "llvm.x86.avx512.vpdpwssd.512", kind, values[0], counts, weights)]
            return values[0]
        counts = builder.bitcast(builder.add(builder.add(a, b), builder.add(c, c)), _SHORTS)
        pairs = builder.lshr(builder.mul(counts, _filled(_SHORTS, 257)), _filled(_SHORTS, 8))
        return builder.add(values[0], _dot_pairs(builder, pairs, _filled(_SHORTS, 1 << 12)))

    return INTS(INTS, INTS, INTS, INTS), emit
