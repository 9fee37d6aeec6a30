// A Python function's bytecode, reduced to the instructions that the prover follows.
//
// The translation is made in Python (`tripguard._engine.bytecode`), where `dis` hides the differences
// between versions. Calls take no NULL slot here, and jumps name an instruction's index.
#pragma once

#include <vector>

#include "base/ref.h"

namespace tripguard {

struct Instruction {
  enum class Op : uint8_t {
    stop,  // anything that the prover does not follow
    load,
    store,
    constant,
    global,
    free,
    attribute,
    super_attribute,
    call,
    item,
    contains,
    equal,
    identical,
    truth,
    negate,
    jump,
    jump_if_true,
    copy,
    pop,
    text,  // joins `count` strings
    raise,
    finish,
  };
  Op op;
  size_t count;       // or an index
  PyObject* operand;  // a name or a constant
};

struct Routine {
  Ref code;  // a weak reference
  Ref translation;
  std::vector<Instruction> instructions;
  Py_ssize_t class_cell = -1;  // the index of `__class__` in the closure
};

// Null until translate() has been called for this code.
const Routine* find_routine(PyObject* code);

// Runs Python. Does nothing until there is a translator.
void translate(PyObject* code);
void set_translator(PyObject* translator);

}  // namespace tripguard
