#include "guard/relation.h"

#include <algorithm>
#include <array>
#include <bit>

namespace tripguard {
namespace {

class Whole : public RemainingCheck {
 public:
  Whole(const Relation& relation, std::vector<Operand> operands)
      : relation_(&relation), operands_(std::move(operands)) {}

  // The values are gathered on the stack, since holds() may come back here.
  bool holds(std::span<PyObject* const> live_values) override {
    std::array<PyObject*, 8> few{};
    std::vector<PyObject*> many(operands_.size() > few.size() ? operands_.size() : 0);
    const std::span values(many.empty() ? few.data() : many.data(), operands_.size());
    std::ranges::transform(operands_, values.begin(),
                           [&](Operand operand) { return operand.in(live_values); });
    return relation_->holds(values);
  }

 private:
  Rc<const Relation> relation_;
  std::vector<Operand> operands_;
};

class Same : public Relation {
 public:
  using Relation::Relation;
  [[nodiscard]] bool holds(std::span<PyObject* const> values) const override {
    return std::ranges::adjacent_find(values, std::not_equal_to()) == values.end();
  }

 private:
  [[nodiscard]] bool is_stable(std::span<PyObject* const> /*values*/) const override { return true; }
};

class Predicate : public Relation {
 public:
  Predicate(std::vector<Position> operands, Ref function)
      : Relation(std::move(operands)), function_(std::move(function)) {}
  [[nodiscard]] bool holds(std::span<PyObject* const> values) const override {
    return attempt_truth(PyObject_Vectorcall(function_.get(), values.data(), values.size(), nullptr));
  }

 private:
  Ref function_;
};

// Maps keys to labels, by open addressing. Key 0 is never stored: it clashes with nothing.
class Labels {
 public:
  explicit Labels(size_t capacity) : slots_(std::bit_ceil((2 * capacity) + 1)) {}
  void clear() { std::ranges::fill(slots_, Slot{}); }
  [[nodiscard]] bool admits(uint64_t key, uint32_t label) const {
    const Slot& slot = slots_[find(key)];
    return slot.key == 0 || slot.label == label;
  }
  bool add(uint64_t key, uint32_t label) {
    Slot& slot = slots_[find(key)];
    if (slot.key == 0) slot = {key, label};
    return slot.label == label;
  }

 private:
  struct Slot {
    uint64_t key = 0;
    uint32_t label = 0;
  };
  [[nodiscard]] size_t find(uint64_t key) const {
    size_t index = mix(0, key) & (slots_.size() - 1);
    while (slots_[index].key != 0 && slots_[index].key != key) index = (index + 1) & (slots_.size() - 1);
    return index;
  }
  std::vector<Slot> slots_;
};

uint64_t key_of(PyObject* value, bool by_value) {
  return by_value && PyLong_Check(value) ? PyLong_AsUnsignedLongLongMask(value) : address_of(value);
}

// The stable operands are apart already, so each live one costs two table lookups.
class LiveApart : public RemainingCheck {
 public:
  struct Member {
    uint32_t live;
    uint32_t label;
  };
  LiveApart(Labels stable, std::vector<Member> members, bool by_value)
      : stable_(std::move(stable)),
        seen_(members.size()),
        members_(std::move(members)),
        by_value_(by_value) {}

  bool holds(std::span<PyObject* const> live_values) override {
    seen_.clear();
    return std::ranges::all_of(members_, [&](Member member) {
      const uint64_t key = key_of(live_values[member.live], by_value_);
      return stable_.admits(key, member.label) && seen_.add(key, member.label);
    });
  }

 private:
  Labels stable_;
  Labels seen_;
  std::vector<Member> members_;
  bool by_value_;
};

class Apart : public Relation {
 public:
  Apart(std::vector<Position> operands, std::vector<uint32_t> labels, bool by_value)
      : Relation(std::move(operands)), labels_(std::move(labels)), by_value_(by_value) {}

  [[nodiscard]] bool holds(std::span<PyObject* const> values) const override {
    Labels seen(values.size());
    for (size_t i = 0; i < values.size(); ++i) {
      if (!seen.add(key_of(values[i], by_value_), labels_[i])) return false;
    }
    return true;
  }

  [[nodiscard]] std::unique_ptr<RemainingCheck> specialize(std::vector<Operand> operands) const override {
    Labels stable(operands.size());
    std::vector<LiveApart::Member> members;
    for (size_t i = 0; i < operands.size(); ++i) {
      if (operands[i].stable == nullptr) {
        members.push_back({operands[i].live, labels_[i]});
        continue;
      }
      // A witness fixes the value of an exact int. Of any other object it may fix only the address.
      const bool fixed = !by_value_ || PyLong_CheckExact(operands[i].stable);
      if (!fixed || !stable.add(key_of(operands[i].stable, by_value_), labels_[i])) {
        return std::make_unique<Whole>(*this, std::move(operands));
      }
    }
    if (members.empty()) return nullptr;
    return std::make_unique<LiveApart>(std::move(stable), std::move(members), by_value_);
  }

 private:
  std::vector<uint32_t> labels_;
  bool by_value_;
};

}  // namespace

std::unique_ptr<RemainingCheck> Relation::specialize(std::vector<Operand> operands) const {
  std::vector<PyObject*> values(operands.size());
  std::ranges::transform(operands, values.begin(), &Operand::stable);
  if (std::ranges::count(values, nullptr) == 0 && is_stable(values) && holds(values)) return nullptr;
  return std::make_unique<Whole>(*this, std::move(operands));
}

Rc<const Relation> Relation::same(std::vector<Position> operands) { return make<Same>(std::move(operands)); }

Rc<const Relation> Relation::apart(std::vector<Position> operands, std::vector<uint32_t> labels,
                                   bool by_value) {
  if (labels.size() != operands.size()) raise(PyExc_ValueError, "each operand needs one label");
  return make<Apart>(std::move(operands), std::move(labels), by_value);
}

Rc<const Relation> Relation::predicate(std::vector<Position> operands, Ref function) {
  return make<Predicate>(std::move(operands), std::move(function));
}

}  // namespace tripguard
