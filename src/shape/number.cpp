#include "shape/number.h"

#include <cmath>

namespace tripguard {
namespace {

// Up to here, every integer is a double.
constexpr int64_t kExact = int64_t{1} << 53U;

bool is_exact(Number number) {
  return number.form == Number::real || (-kExact <= number.i && number.i <= kExact);
}
double as_real(Number number) {
  return number.form == Number::real ? number.f : static_cast<double>(number.i);
}
Number truth(bool value) { return Number::whole(value ? 1 : 0); }

Number to_integer(double value) {
  return std::abs(value) <= static_cast<double>(kExact) ? Number::whole(static_cast<int64_t>(value))
                                                        : Number();
}

template <typename T>
Number compare(Operator op, T a, T b, Number left, Number right) {
  switch (op) {
    case Operator::less:
      return truth(a < b);
    case Operator::at_most:
      return truth(a <= b);
    case Operator::equal:
      return truth(a == b);
    case Operator::unequal:
      return truth(a != b);
    case Operator::greater:
      return truth(a > b);
    case Operator::at_least:
      return truth(a >= b);
    case Operator::minimum:  // the first wins unless the second beats it, which decides ties and NaNs
      return b < a ? right : left;
    case Operator::maximum:
      return b > a ? right : left;
    default:
      return {};
  }
}

Number integer_power(int64_t base, int64_t exponent) {
  constexpr int64_t kBits = 64;
  if (exponent < 0 || exponent > kBits) return {};
  int64_t result = 1;
  for (; exponent > 0; --exponent) {
    if (__builtin_mul_overflow(result, base, &result)) return {};
  }
  return Number::whole(result);
}

Number on_integers(Operator op, Number left, Number right) {
  const int64_t a = left.i;
  const int64_t b = right.i;
  int64_t result = 0;
  switch (op) {
    case Operator::add:
      return __builtin_add_overflow(a, b, &result) ? Number() : Number::whole(result);
    case Operator::subtract:
      return __builtin_sub_overflow(a, b, &result) ? Number() : Number::whole(result);
    case Operator::multiply:
      return __builtin_mul_overflow(a, b, &result) ? Number() : Number::whole(result);
    case Operator::floor_divide:
    case Operator::modulo: {
      if (b == 0 || a == INT64_MIN) return {};
      // C++ rounds towards zero, and Python down.
      const bool adjust = a % b != 0 && (a < 0) != (b < 0);
      if (op == Operator::modulo) return Number::whole((a % b) + (adjust ? b : 0));
      return Number::whole((a / b) - (adjust ? 1 : 0));
    }
    case Operator::divide:
      return b != 0 && is_exact(left) && is_exact(right) ? Number::fraction(as_real(left) / as_real(right))
                                                         : Number();
    case Operator::power:
      return integer_power(a, b);
    case Operator::bit_and:
      return Number::whole(a & b);
    case Operator::bit_or:
      return Number::whole(a | b);
    case Operator::bit_xor:
      return Number::whole(a ^ b);
    default:
      return compare(op, a, b, left, right);
  }
}

Number on_reals(Operator op, Number left, Number right) {
  const double a = as_real(left);
  const double b = as_real(right);
  switch (op) {
    case Operator::add:
      return Number::fraction(a + b);
    case Operator::subtract:
      return Number::fraction(a - b);
    case Operator::multiply:
      return Number::fraction(a * b);
    case Operator::divide:
      return b != 0 ? Number::fraction(a / b) : Number();
    default:
      return compare(op, a, b, left, right);
  }
}

}  // namespace

Number Number::of(PyObject* value) {
  if (PyFloat_CheckExact(value)) return fraction(PyFloat_AS_DOUBLE(value));
  if (!PyLong_CheckExact(value) && !PyBool_Check(value)) return {};
  int overflow = 0;
  const int64_t result = PyLong_AsLongLongAndOverflow(value, &overflow);
  return overflow == 0 ? whole(result) : Number();
}

Number apply(Operator op, Number left, Number right) {
  if (left.form == Number::undecided || right.form == Number::undecided) return {};
  if (left.form == Number::integer && right.form == Number::integer) return on_integers(op, left, right);
  return is_exact(left) && is_exact(right) ? on_reals(op, left, right) : Number();
}

Number apply(Operator op, Number operand) {
  if (operand.form == Number::undecided) return {};
  const bool whole = operand.form == Number::integer;
  switch (op) {
    case Operator::negative:
      return whole ? apply(Operator::subtract, Number::whole(0), operand) : Number::fraction(-operand.f);
    case Operator::absolute:
      if (!whole) return Number::fraction(std::abs(operand.f));
      return operand.i < 0 ? apply(Operator::negative, operand) : operand;
    case Operator::to_float:
      return is_exact(operand) ? Number::fraction(as_real(operand)) : Number();
    case Operator::truncate:
      return whole ? operand : to_integer(std::trunc(operand.f));
    case Operator::floor:
      return whole ? operand : to_integer(std::floor(operand.f));
    case Operator::ceiling:
      return whole ? operand : to_integer(std::ceil(operand.f));
    case Operator::round:  // to even, as Python does
      return whole ? operand : to_integer(std::nearbyint(operand.f));
    case Operator::is_nan:
      return truth(std::isnan(operand.f));
    case Operator::negate:
      return truth(!operand.truth());
    default:
      return {};
  }
}

}  // namespace tripguard
