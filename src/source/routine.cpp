#include "source/routine.h"

#include <algorithm>
#include <array>
#include <string_view>
#include <unordered_map>

#include "base/cpython.h"
#include "base/kind.h"

namespace tripguard {

struct Routines {
  Ref translator;
  std::unordered_map<PyObject*, Routine> known;
  size_t next_sweep = 64;
};

namespace {

constexpr std::array kOpNames = {
    "stop",         "load", "store",    "constant", "global",    "free",  "attribute", "super_attribute",
    "call",         "item", "contains", "equal",    "identical", "truth", "negate",    "jump",
    "jump_if_true", "copy", "pop",      "text",     "raise",     "finish"};
static_assert(kOpNames.size() == static_cast<size_t>(Instruction::Op::finish) + 1);

bool is_alive(const Routine& routine) { return cpython::referent(routine.code.get()) != Py_None; }

Instruction parse(Arguments parts) {
  const auto* name = std::ranges::find_if(
      kOpNames, [&](const char* it) { return PyUnicode_CompareWithASCIIString(parts.text(0), it) == 0; });
  if (name == kOpNames.end()) raise(PyExc_ValueError, "unknown instruction");
  return {static_cast<Instruction::Op>(name - kOpNames.begin()), parts.bits(1), parts.object(2)};
}

}  // namespace

const Routine* find_routine(PyObject* code) {
  const auto& known = state.routines->known;
  const auto found = known.find(code);
  return found != known.end() && is_alive(found->second) ? &found->second : nullptr;
}

void translate(PyObject* code) {
  auto& routines = *state.routines;
  if (!routines.translator || find_routine(code) != nullptr) return;
  Routine routine;
  routine.translation = attempt(PyObject_CallOneArg(routines.translator.get(), code));
  if (!routine.translation || !PyTuple_Check(routine.translation.get())) return;
  routine.code = Ref::checked(PyWeakref_NewRef(code, nullptr));
  const Arguments translation(routine.translation.get());
  routine.class_cell = translation.integer(0);
  const Arguments instructions = translation.tuple(1);
  for (size_t i = 0; i < instructions.size(); ++i)
    routine.instructions.push_back(parse(instructions.tuple(i)));

  if (routines.known.size() >= routines.next_sweep) {
    std::erase_if(routines.known, [](const auto& item) { return !is_alive(item.second); });
    routines.next_sweep = (2 * routines.known.size()) + 64;
  }
  routines.known[code] = std::move(routine);
}

void set_translator(PyObject* translator) { state.routines->translator = Ref::borrow(translator); }

}  // namespace tripguard
