// A relation written as arithmetic over sizes, strides, ints and floats.
#pragma once

#include "guard/relation.h"

namespace tripguard {

// `program` is nested tuples:
//   ("operand", index)   ("constant", value)   ("and", a, b)   ("or", a, b)   ("if", test, a, b)
//   (operator, function, arguments...)
// A known operator is computed on machine numbers where that is exact. Everywhere else `function`, which is
// Python's own implementation of it, decides. The operator "call" is only its function.
Rc<const Relation> make_expression(std::vector<Position> operands, PyObject* program);

}  // namespace tripguard
