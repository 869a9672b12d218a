"""The functions that LLVM calls where a processor lacks an instruction. With these, only libc needs to be linked."""

import string

from tilewright.target import Target
from tilewright.target.extensions import family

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


# 32-bit ARM has no instruction for 64-bit division or conversion, and some has none for any division.
_DIVISION = """
define arm_aapcscc {i64, i64} @__aeabi_uldivmod(i64 %a, i64 %b) nounwind {
entry:
  %a.zeros = call i64 @llvm.ctlz.i64(i64 %a, i1 false)
  %b.zeros = call i64 @llvm.ctlz.i64(i64 %b, i1 false)
  %gap = call i64 @llvm.usub.sat.i64(i64 %b.zeros, i64 %a.zeros)
  %steps = and i64 %gap, 63
  %first = shl i64 %b, %steps
  br label %step
step:
  %left = phi i64 [%steps, %entry], [%left.next, %step]
  %divisor = phi i64 [%first, %entry], [%divisor.next, %step]
  %quotient = phi i64 [0, %entry], [%quotient.next, %step]
  %rest = phi i64 [%a, %entry], [%rest.next, %step]
  %fits = icmp uge i64 %rest, %divisor
  %less = sub i64 %rest, %divisor
  %rest.next = select i1 %fits, i64 %less, i64 %rest
  %bit = zext i1 %fits to i64
  %doubled = shl i64 %quotient, 1
  %quotient.next = or i64 %doubled, %bit
  %divisor.next = lshr i64 %divisor, 1
  %left.next = sub i64 %left, 1
  %more = icmp ne i64 %left, 0
  br i1 %more, label %step, label %done
done:
  %half = insertvalue {i64, i64} poison, i64 %quotient.next, 0
  %both = insertvalue {i64, i64} %half, i64 %rest.next, 1
  ret {i64, i64} %both
}

define arm_aapcscc {i64, i64} @__aeabi_ldivmod(i64 %a, i64 %b) nounwind {
  %a.size = call i64 @llvm.abs.i64(i64 %a, i1 false)
  %b.size = call i64 @llvm.abs.i64(i64 %b, i1 false)
  %sizes = call arm_aapcscc {i64, i64} @__aeabi_uldivmod(i64 %a.size, i64 %b.size)
  %size = extractvalue {i64, i64} %sizes, 0
  %signs = xor i64 %a, %b
  %is_negative = icmp slt i64 %signs, 0
  %negated = sub i64 0, %size
  %quotient = select i1 %is_negative, i64 %negated, i64 %size
  %whole = mul i64 %quotient, %b
  %rest = sub i64 %a, %whole
  %half = insertvalue {i64, i64} poison, i64 %quotient, 0
  %both = insertvalue {i64, i64} %half, i64 %rest, 1
  ret {i64, i64} %both
}

define arm_aapcscc i64 @__aeabi_d2ulz(double %x) nounwind {
  %scaled = fmul double %x, 0x3DF0000000000000
  %high = call i32 @llvm.fptoui.sat.i32.f64(double %scaled)
  %high.back = uitofp i32 %high to double
  %taken = fmul double %high.back, 4294967296.0
  %rest = fsub double %x, %taken
  %low = call i32 @llvm.fptoui.sat.i32.f64(double %rest)
  %high.wide = zext i32 %high to i64
  %low.wide = zext i32 %low to i64
  %shifted = shl i64 %high.wide, 32
  %result = or i64 %shifted, %low.wide
  ret i64 %result
}

define arm_aapcscc i64 @__aeabi_d2lz(double %x) nounwind {
  %size = call double @llvm.fabs.f64(double %x)
  %whole = call arm_aapcscc i64 @__aeabi_d2ulz(double %size)
  %negated = sub i64 0, %whole
  %is_negative = fcmp olt double %x, 0.0
  %result = select i1 %is_negative, i64 %negated, i64 %whole
  ret i64 %result
}
"""
_SIGNED_OR_NOT = string.Template("""
define arm_aapcscc {i32, i32} @__aeabi_${u}idivmod(i32 %a, i32 %b) nounwind {
  %quotient = call arm_aapcscc i32 @__aeabi_${u}idiv(i32 %a, i32 %b)
  %whole = mul i32 %quotient, %b
  %rest = sub i32 %a, %whole
  %half = insertvalue {i32, i32} poison, i32 %quotient, 0
  %both = insertvalue {i32, i32} %half, i32 %rest, 1
  ret {i32, i32} %both
}

; A double's quotient of 32-bit integers is never rounded up to the next whole number.
define arm_aapcscc i32 @__aeabi_${u}idiv(i32 %a, i32 %b) nounwind {
  %x = ${s}itofp i32 %a to double
  %y = ${s}itofp i32 %b to double
  %ratio = fdiv double %x, %y
  %quotient = call i32 @llvm.fpto${s}i.sat.i32.f64(double %ratio)
  ret i32 %quotient
}

define arm_aapcscc double @__aeabi_${u}l2d(i64 %x) nounwind {
  %shifted = lshr i64 %x, 32
  %high = trunc i64 %shifted to i32
  %low = trunc i64 %x to i32
  %high.float = ${s}itofp i32 %high to double
  %low.float = uitofp i32 %low to double
  %scaled = fmul double %high.float, 4294967296.0
  %result = fadd double %scaled, %low.float
  ret double %result
}

; Bits that a double would round away are first folded into one that it keeps, so that only one rounding counts.
define arm_aapcscc float @__aeabi_${u}l2f(i64 %x) nounwind {
  %low = and i64 %x, 2047
  %carried = add i64 %low, 2047
  %marked = or i64 %x, %carried
  %folded = and i64 %marked, -2048
  %rough = call arm_aapcscc double @__aeabi_${u}l2d(i64 %x)
  %size = call double @llvm.fabs.f64(double %rough)
  %is_exact = fcmp olt double %size, 9007199254740992.0
  %kept = select i1 %is_exact, i64 %x, i64 %folded
  %exact = call arm_aapcscc double @__aeabi_${u}l2d(i64 %kept)
  %result = fptrunc double %exact to float
  ret float %result
}

define arm_aapcscc i64 @__aeabi_f2${u}lz(float %x) nounwind {
  %wide = fpext float %x to double
  %result = call arm_aapcscc i64 @__aeabi_d2${u}lz(double %wide)
  ret i64 %result
}
""")


def emit_builtins(target: Target) -> str:
    """The text of a module with the functions that this target needs."""
    texts = [_ROUNDING.substitute(type="float", bits="f32", f="f", WHOLE=f"{2**23}.0")]
    texts += [_ROUNDING.substitute(type="double", bits="f64", f="", WHOLE=f"{2**52}.0")]
    if family(target.triple) == "arm":
        texts += [_DIVISION, _SIGNED_OR_NOT.substitute(u="", s="s"), _SIGNED_OR_NOT.substitute(u="u", s="u")]
    return "".join(texts)
