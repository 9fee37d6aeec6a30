// The prover's walk through one call of a Python function.
#include <algorithm>
#include <vector>

#include "base/lazy_imports.h"
#include "source/prover.h"
#include "source/routine.h"

namespace tripguard {

class Activation {
 public:
  Activation(Prover& prover, Seen function, const Routine& routine, std::span<const Known> arguments)
      : prover_(prover),
        evidence_(prover.evidence_),
        function_(reinterpret_cast<PyFunctionObject*>(function.object)),
        body_(evidence_.typed(function).body),
        routine_(routine),
        has_arguments_(!arguments.empty()),
        locals_(arguments.begin(), arguments.end()) {}

  Known run() {
    for (size_t next = 0; next < routine_.instructions.size() && --prover_.fuel_ > 0;) {
      const Instruction& instruction = routine_.instructions[next++];
      switch (instruction.op) {
        case Op::finish:
          return pop();
        case Op::raise:
          return pop().is(Known::error) ? Known::missing : Known::unknown;
        case Op::jump:
          next = instruction.count;
          break;
        case Op::jump_if_true: {
          const auto truth = prover_.truth(pop());
          if (!truth) return {};
          if (*truth) next = instruction.count;
          break;
        }
        case Op::store:
          locals_.resize(std::max(locals_.size(), instruction.count + 1));
          locals_[instruction.count] = pop();
          break;
        case Op::pop:
          pop();
          break;
        default: {
          const Known result = evaluate(instruction);
          if (result.is(Known::unknown) || result.is(Known::missing)) return result;
          stack_.push_back(result);
        }
      }
    }
    return {};
  }

 private:
  using Op = Instruction::Op;

  Known pop() {
    if (stack_.empty()) return {};
    const Known top = stack_.back();
    stack_.pop_back();
    return top;
  }

  std::vector<Known> pop(size_t count) {
    std::vector<Known> values(count);
    for (size_t i = count; i > 0; --i) values[i - 1] = pop();
    return values;
  }

  Known evaluate(const Instruction& instruction) {
    // A probe can outlive the code, and so the routine that owns the operand.
    PyObject* operand =
        instruction.operand == Py_None ? Py_None : evidence_.own(Ref::borrow(instruction.operand)).object;
    switch (instruction.op) {
      case Op::load:
        return instruction.count < locals_.size() ? locals_[instruction.count] : Known();
      case Op::constant:
        return Known::of(Seen{operand});
      case Op::global:
        return global(operand);
      case Op::free:
        return free_variable(static_cast<Py_ssize_t>(instruction.count));
      case Op::attribute:
        return attribute(pop(), operand);
      case Op::super_attribute: {
        const auto arguments = pop(2);
        // Anything else that is named `super` may be called without these arguments.
        const Known callable = pop();
        const Known made = is_super(callable) ? prover_.call(callable, arguments) : Known();
        return made.is(Known::super) ? attribute(made, operand) : Known();
      }
      case Op::call: {
        const auto arguments = pop(instruction.count);
        return call(pop(), arguments);
      }
      case Op::truth:
      case Op::negate: {
        const auto truth = prover_.truth(pop());
        return truth ? Known::of(*truth == (instruction.op == Op::truth)) : Known();
      }
      case Op::copy:
        return stack_.empty() ? Known() : stack_.back();
      case Op::text:
        return std::ranges::all_of(pop(instruction.count), is_text) ? Known::text : Known::unknown;
      case Op::item:
      case Op::contains:
      case Op::equal:
      case Op::identical: {
        const auto operands = pop(2);
        return binary(instruction.op, operands[0], operands[1]);
      }
      default:
        return {};
    }
  }

  static bool is_super(const Known& known) {
    return known.is(Known::object) && known.value.object == as_object(&PySuper_Type);
  }

  static bool is_text(const Known& known) {
    return known.is(Known::text) || (known.is(Known::object) && PyUnicode_CheckExact(known.value.object));
  }

  Known binary(Op op, const Known& left, const Known& right) {
    if (!left.is(Known::object) || !right.is(Known::object)) return {};
    if (op == Op::item) return prover_.item(left.value, right.value);
    if (op == Op::contains) return prover_.contains(right.value, left.value);
    if (op == Op::identical) return Known::of(left.value.object == right.value.object);
    PyObject* first = prover_.constant(left);
    PyObject* second = prover_.constant(right);
    if (first == nullptr || second == nullptr) return {};
    Ref equal = attempt(PyObject_RichCompare(first, second, Py_EQ));
    return equal && PyBool_Check(equal.get()) ? Known::of(equal.get() == Py_True) : Known();
  }

  Known attribute(const Known& owner, PyObject* name) {
    if (owner.is(Known::super)) return prover_.super_attribute(owner.value, owner.self, name);
    return owner.is(Known::object) ? prover_.attribute(owner.value, name) : Known();
  }

  Known call(const Known& callable, std::span<const Known> arguments) {
    if (is_super(callable) && arguments.empty()) {
      if (routine_.class_cell < 0 || !has_arguments_) return {};
      return prover_.call(callable, std::array{free_variable(routine_.class_cell), locals_[0]});
    }
    return prover_.call(callable, arguments);
  }

  Known global(PyObject* name) {
    for (PyObject* const* slot : {&function_->func_globals, &function_->func_builtins}) {
      const auto found = prover_.lookup(evidence_.follow(slot, body_), {name});
      if (!found) return {};
      if (found->object != nullptr)
        return cpython::is_lazy_import(found->object) ? Known() : Known::of(*found);
    }
    return {};
  }

  Known free_variable(Py_ssize_t index) {
    const Seen closure = evidence_.follow(&function_->func_closure, body_);
    const Seen cell = closure.object == nullptr ? Seen{} : evidence_.sequence_item(closure, index);
    if (cell.object == nullptr) return {};
    const Seen value =
        evidence_.follow(&reinterpret_cast<PyCellObject*>(cell.object)->ob_ref, evidence_.typed(cell).body);
    return value.object == nullptr ? Known() : Known::of(value);
  }

  Prover& prover_;
  Evidence& evidence_;
  PyFunctionObject* function_;
  uint32_t body_;
  const Routine& routine_;
  bool has_arguments_;
  std::vector<Known> locals_;
  std::vector<Known> stack_;
};

Known Prover::run(Seen function, std::span<const Known> arguments) {
  constexpr int kDeepestCall = 24;
  constexpr int kOtherConventions =
      CO_VARARGS | CO_VARKEYWORDS | CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR;
  auto* object = reinterpret_cast<PyFunctionObject*>(function.object);
  const Seen seen_code =
      evidence_.anchor(evidence_.follow(&object->func_code, evidence_.typed(function).body));
  const auto* code = reinterpret_cast<PyCodeObject*>(seen_code.object);
  if (depth_ == kDeepestCall || (code->co_flags & kOtherConventions) != 0 || code->co_kwonlyargcount != 0 ||
      static_cast<size_t>(code->co_argcount) != arguments.size()) {
    return {};
  }
  const Routine* routine = find_routine(seen_code.object);
  if (routine == nullptr) {
    evidence_.untranslated.push_back(Ref::borrow(seen_code.object));
    return {};
  }
  ++depth_;
  const Known result = Activation(*this, function, *routine, arguments).run();
  --depth_;
  // The function might catch the AttributeError.
  return result.is(Known::missing) && PyBytes_GET_SIZE(code->co_exceptiontable) != 0 ? Known() : result;
}

}  // namespace tripguard
