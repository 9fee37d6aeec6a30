#include "shape/expression.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "shape/number.h"

namespace tripguard {
namespace {

constexpr std::array<std::string_view, 29> kOperators = {
    "add",     "subtract", "multiply",   "floor_divide", "modulo",   "divide",   "power",    "bit_and",
    "bit_or",  "bit_xor",  "shift_left", "shift_right",  "less",     "at_most",  "equal",    "unequal",
    "greater", "at_least", "minimum",    "maximum",      "negative", "absolute", "to_float", "truncate",
    "floor",   "ceiling",  "round",      "is_nan",       "negate"};
static_assert(kOperators.size() == static_cast<size_t>(Operator::negate) + 1);

using Values = std::span<PyObject* const>;

class Expression : public Relation {
 public:
  Expression(std::vector<Position> operands, PyObject* program)
      : Relation(std::move(operands)), program_(Ref::borrow(program)) {
    if (!PyTuple_Check(program)) raise(PyExc_TypeError, "an expression is a tuple");
    terms_.emplace_back();
    parse(0, Arguments(program), 0);
  }

  [[nodiscard]] bool holds(Values values) const override {
    const Number result = compute(terms_[0], values);
    if (result.form != Number::undecided) return result.truth();
    return attempt_truth(evaluate(terms_[0], values).release());
  }

 private:
  static constexpr int kDeepest = 500;
  enum class Form : uint8_t { operand, constant, both, either, choice, unary, binary, call };
  struct Term {
    Form form = Form::call;
    Operator op = Operator::add;
    uint32_t first = 0;  // the first of its adjacent arguments, or the operand's index
    uint32_t count = 0;
    PyObject* object = nullptr;  // the constant or the function
    Number number;
  };

  void parse(size_t place, Arguments parts, int depth) {
    if (depth > kDeepest) raise(PyExc_OverflowError, "the expression is nested too deeply");
    const char* text = PyUnicode_AsUTF8(parts.text(0));
    if (text == nullptr) throw PythonError();
    const std::string_view name = text;
    Term term;
    if (name == "operand") {
      if (parts.bits(1) >= operands().size()) raise(PyExc_ValueError, "no such operand");
      terms_[place] = {.form = Form::operand, .first = static_cast<uint32_t>(parts.bits(1))};
      return;
    }
    if (name == "constant") {
      terms_[place] = {
          .form = Form::constant, .object = parts.object(1), .number = Number::of(parts.object(1))};
      return;
    }
    const bool is_control = name == "and" || name == "or" || name == "if";
    const size_t skipped = is_control ? 1 : 2;
    if (!is_control) term.object = parts.callable(1);
    term.count = static_cast<uint32_t>(parts.size() - skipped);
    size_t expected = term.count;
    if (is_control) {
      term.form = name == "and" ? Form::both : Form::either;
      if (name == "if") term.form = Form::choice;
      expected = name == "if" ? 3 : 2;
    } else if (name != "call") {
      const auto* known = std::ranges::find(kOperators, name);
      if (known == kOperators.end()) raise(PyExc_ValueError, "unknown operator");
      term.op = static_cast<Operator>(known - kOperators.begin());
      term.form = term.op >= Operator::negative ? Form::unary : Form::binary;
      expected = term.form == Form::unary ? 1 : 2;
    }
    if (term.count != expected) raise(PyExc_ValueError, "wrong number of operands");
    is_opaque_ = is_opaque_ || term.form == Form::call;
    term.first = static_cast<uint32_t>(terms_.size());
    terms_.resize(terms_.size() + term.count);
    terms_[place] = term;
    for (uint32_t i = 0; i < term.count; ++i) parse(term.first + i, parts.tuple(skipped + i), depth + 1);
  }

  // The argument that gives a control term its value, once the first has been tested.
  static uint32_t branch(const Term& term, bool truth) {
    if (term.form == Form::choice) return truth ? 1 : 2;
    return truth == (term.form == Form::both) ? 1 : 0;
  }

  [[nodiscard]] Number compute(const Term& term, Values values) const {
    if (term.form == Form::operand) return Number::of(values[term.first]);
    if (term.form == Form::constant) return term.number;
    if (term.form == Form::call) return {};
    const Number first = compute(terms_[term.first], values);
    if (first.form == Number::undecided) return {};
    if (term.form == Form::unary) return apply(term.op, first);
    if (term.form == Form::binary) return apply(term.op, first, compute(terms_[term.first + 1], values));
    const uint32_t chosen = branch(term, first.truth());
    return chosen == 0 ? first : compute(terms_[term.first + chosen], values);
  }

  // Null with an error set if Python raises.
  [[nodiscard]] Ref evaluate(const Term& term, Values values) const {
    if (term.form == Form::operand) return Ref::borrow(values[term.first]);
    if (term.form == Form::constant) return Ref::borrow(term.object);
    if (term.object == nullptr) {
      Ref first = evaluate(terms_[term.first], values);
      const int truth = first ? PyObject_IsTrue(first.get()) : -1;
      if (truth < 0) return {};
      const uint32_t chosen = branch(term, truth != 0);
      return chosen == 0 ? first : evaluate(terms_[term.first + chosen], values);
    }
    const Ref arguments = Ref::checked(PyTuple_New(term.count));
    for (uint32_t i = 0; i < term.count; ++i) {
      Ref argument = evaluate(terms_[term.first + i], values);
      if (!argument) return {};
      PyTuple_SET_ITEM(arguments.get(), i, argument.release());
    }
    return Ref::steal(PyObject_Call(term.object, arguments.get(), nullptr));
  }

  // A witness owns or anchors each number that it hands out.
  [[nodiscard]] bool is_stable(Values values) const override {
    return !is_opaque_ && compute(terms_[0], values).form != Number::undecided;
  }

  Ref program_;
  std::vector<Term> terms_;
  bool is_opaque_ = false;
};

}  // namespace

Rc<const Relation> make_expression(std::vector<Position> operands, PyObject* program) {
  return make<Expression>(std::move(operands), program);
}

}  // namespace tripguard
