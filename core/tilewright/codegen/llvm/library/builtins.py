"""The functions that LLVM calls by name where a processor has no instruction. Having them here spares users libm."""

import string

from tilewright.target import Target

_ROUNDING = string.Template("""
declare $type @llvm.fabs.$bits($type)
declare $type @llvm.copysign.$bits($type, $type)

define $type @nearbyint$f($type %x) nounwind {
  %size = call $type @llvm.fabs.$bits($type %x)
  %shifted = fadd $type %size, $WHOLE
  %rounded = fsub $type %shifted, $WHOLE
  %signed = call $type @llvm.copysign.$bits($type %rounded, $type %x)
  %has_fraction = fcmp olt $type %size, $WHOLE
  %result = select i1 %has_fraction, $type %signed, $type %x
  ret $type %result
}

define $type @floor$f($type %x) nounwind {
  %nearest = call $type @nearbyint$f($type %x) nobuiltin
  %is_above = fcmp ogt $type %nearest, %x
  %below = fsub $type %nearest, 1.0
  %result = select i1 %is_above, $type %below, $type %nearest
  ret $type %result
}

define $type @ceil$f($type %x) nounwind {
  %negated = fneg $type %x
  %floor = call $type @floor$f($type %negated) nobuiltin
  %result = fneg $type %floor
  ret $type %result
}
""")


def emit_builtins(target: Target) -> str:
    texts = [_ROUNDING.substitute(type="float", bits="f32", f="f", WHOLE=f"{2**23}.0")]
    texts += [_ROUNDING.substitute(type="double", bits="f64", f="", WHOLE=f"{2**52}.0")]
    return "".join(texts)
