// Python's arithmetic on machine numbers, wherever a machine number gives Python's answer.
#pragma once

#include <cstdint>

#include "base/ref.h"

namespace tripguard {

enum class Operator : uint8_t {
  add,
  subtract,
  multiply,
  floor_divide,
  modulo,
  divide,
  power,
  bit_and,
  bit_or,
  bit_xor,
  shift_left,
  shift_right,
  less,
  at_most,
  equal,
  unequal,
  greater,
  at_least,
  minimum,
  maximum,
  // One operand from here on.
  negative,
  absolute,
  to_float,
  truncate,
  floor,
  ceiling,
  round,
  is_nan,
  negate,
};

// A bool counts as an int. `undecided` stands for all else: other types, overflow, an exception.
struct Number {
  enum Form : uint8_t { undecided, integer, real };
  static Number of(PyObject* value);
  static Number whole(int64_t value) { return {integer, value, 0}; }
  static Number fraction(double value) { return {real, 0, value}; }

  [[nodiscard]] bool truth() const { return form == integer ? i != 0 : f != 0; }

  Form form = undecided;
  int64_t i = 0;
  double f = 0;
};

Number apply(Operator op, Number operand);
Number apply(Operator op, Number left, Number right);

}  // namespace tripguard
