// Guards on tensors.
#include <vector>

#include "guard/guard.h"
#include "tensor/tensor.h"

namespace tripguard {
namespace {

std::optional<uint64_t> hash_of_sizes(PyObject* value) {
  const TensorView tensor(value);
  if (!tensor.is_plain()) return std::nullopt;
  const std::span sizes(tensor.sizes(), static_cast<size_t>(tensor.rank()));
  uint64_t hash = sizes.size();
  for (const int64_t size : sizes) hash = mix(hash, static_cast<uint64_t>(size));
  return hash;
}

// Class, dispatch keys, dtype, device index, requires_grad, sizes and strides. A size or stride of None
// may be anything. The keys are the tensor's own, or else those that the calling thread sees it with.
class TensorMatch : public Guard {
 public:
  explicit TensorMatch(Arguments arguments)
      : type_(arguments.bits(0)),
        keys_(arguments.bits(1)),
        through_thread_(arguments.flag(2)),
        dtype_(static_cast<uint16_t>(arguments.bits(3))),
        device_index_(static_cast<int>(arguments.integer(4))),
        requires_grad_(arguments.flag(5)) {
    const Arguments sizes = arguments.tuple(6);
    const Arguments strides = arguments.tuple(7);
    const auto extent = [](Arguments all, size_t i) {
      return all.object(i) == Py_None ? kAny : all.integer(i);
    };
    for (size_t i = 0; i < sizes.size(); ++i) dimensions_.push_back({extent(sizes, i), extent(strides, i)});
  }

  bool holds(PyObject* value, Scope& scope) const override {
    if (address_of(Py_TYPE(value)) != type_) return false;
    const TensorView tensor(value);
    if (!tensor.is_plain()) return holds_publicly(value, scope);
    if (static_cast<size_t>(tensor.rank()) != dimensions_.size()) return false;
    const int64_t* size = tensor.sizes();
    const int64_t* stride = tensor.strides();
    for (const Dimension& wanted : dimensions_) {
      if (!fits(*size++, wanted.size) || !fits(*stride++, wanted.stride)) return false;
    }
    if (tensor.dtype() != dtype_ || tensor.device_index() != device_index_ ||
        !has_keys(tensor.keys(), scope)) {
      return false;
    }
    if (const auto requires_grad = tensor.requires_grad()) return *requires_grad == requires_grad_;
    const Ref flag = attempt(PyObject_GenericGetAttr(value, TRIPGUARD_NAME("requires_grad")));
    return flag.get() == (requires_grad_ ? Py_True : Py_False);
  }

  bool observe(Seen value, Evidence& evidence) const override {
    const TensorView tensor(value.object);
    if (!tensor.is_plain() || tensor.rank() > TensorView::kInlineRank ||
        !tensor.requires_grad().has_value()) {
      return false;
    }
    unsigned sizes = 0;
    unsigned strides = 0;
    for (unsigned i = 0; i < dimensions_.size() && i < TensorView::kInlineRank; ++i) {
      sizes |= static_cast<unsigned>(dimensions_[i].size != kAny) << i;
      strides |= static_cast<unsigned>(dimensions_[i].stride != kAny) << i;
    }
    const uint32_t level = tensor.observe(value, evidence);
    tensor.observe_metadata(level, sizes, strides, evidence);
    tensor.observe_requires_grad(level, evidence);
    if (through_thread_) evidence.require_keys(tensor.keys(), keys_);
    return true;
  }

  [[nodiscard]] Discriminant discriminant() const override {
    uint64_t hash = dimensions_.size();
    for (const Dimension& wanted : dimensions_) {
      if (wanted.size == kAny) return {};
      hash = mix(hash, static_cast<uint64_t>(wanted.size));
    }
    return {hash_of_sizes, hash};
  }

 private:
  static constexpr int64_t kAny = INT64_MIN;
  struct Dimension {
    int64_t size;
    int64_t stride;
  };

  static bool fits(int64_t actual, int64_t wanted) { return actual == wanted || wanted == kAny; }

  bool has_keys(uint64_t own, Scope& scope) const {
    return (through_thread_ ? scope.key_filter().apply(own) : own) == keys_;
  }

  [[gnu::cold]] bool holds_publicly(PyObject* value, Scope& scope) const {
    const Ref keys = read_publicly(value, TRIPGUARD_NAME("keys"));
    if (!keys || !has_keys(PyLong_AsUnsignedLongLongMask(keys.get()), scope)) return false;
    return read_publicly(value, TRIPGUARD_NAME("matches"), arguments()).get() == Py_True;
  }

  uint64_t type_;
  uint64_t keys_;
  bool through_thread_;
  uint16_t dtype_;
  int device_index_;
  bool requires_grad_;
  std::vector<Dimension> dimensions_;
};

// `data_ptr()` is this address. It is computed in place for tensors of one dtype, and `read` gives it for
// others.
class DataPointer : public Guard {
 public:
  explicit DataPointer(Arguments arguments)
      : address_(arguments.bits(0)),
        dtype_(arguments.bits(1)),
        element_size_(arguments.bits(2)),
        read_(arguments.callable(3)) {}

  bool holds(PyObject* value, Scope& /*scope*/) const override {
    const TensorView tensor(value);
    if (!is_readable(tensor)) return holds_publicly(value);
    const auto offset = static_cast<uint64_t>(tensor.storage_offset()[0]);
    const int64_t elements = tensor.storage_offset()[1];
    // NOLINTNEXTLINE(bugprone-unchecked-optional-access): the view is true
    const uint64_t start = read_word(tensor.storage() + state.tensors.layout->data);
    return address_ == (elements == 0 ? 0 : start + (offset * element_size_));
  }

  bool observe(Seen value, Evidence& evidence) const override {
    const TensorView tensor(value.object);
    if (!is_readable(tensor)) return false;
    tensor.observe_data(tensor.observe(value, evidence), evidence);
    return true;
  }

 private:
  [[gnu::cold]] bool holds_publicly(PyObject* value) const {
    const Ref found = is_tensor(value) ? attempt(PyObject_CallOneArg(read_, value)) : Ref();
    return found && PyLong_Check(found.get()) && PyLong_AsUnsignedLongLongMask(found.get()) == address_;
  }

  [[nodiscard]] bool is_readable(const TensorView& tensor) const {
    return tensor.is_plain() && tensor.dtype() == dtype_ && tensor.storage() != nullptr;
  }

  uint64_t address_;
  uint64_t dtype_;
  uint64_t element_size_;
  PyObject* read_;
};

// The tensor lies at this place in this storage, with this dtype and layout. Its class, its flags and its
// gradient are free to change. A tensor that cannot be read in place fails.
class TensorPlace : public Guard {
 public:
  explicit TensorPlace(Arguments arguments)
      : storage_(arguments.bits(0)), offset_(arguments.integer(1)), dtype_(arguments.bits(2)) {
    const Arguments sizes = arguments.tuple(3);
    const Arguments strides = arguments.tuple(4);
    for (size_t i = 0; i < sizes.size(); ++i) {
      sizes_.push_back(sizes.integer(i));
      strides_.push_back(strides.integer(i));
    }
  }

  bool holds(PyObject* value, Scope& /*scope*/) const override {
    const TensorView tensor(value);
    return tensor.is_plain() && address_of(tensor.storage()) == storage_ &&
           *tensor.storage_offset() == offset_ && tensor.dtype() == dtype_ &&
           static_cast<size_t>(tensor.rank()) == sizes_.size() &&
           std::equal(sizes_.begin(), sizes_.end(), tensor.sizes()) &&
           std::equal(strides_.begin(), strides_.end(), tensor.strides());
  }

  bool observe(Seen value, Evidence& evidence) const override {
    const TensorView tensor(value.object);
    if (!tensor.is_plain() || tensor.rank() > TensorView::kInlineRank) return false;
    tensor.observe_place(value, evidence);
    return true;
  }

 private:
  uint64_t storage_;
  int64_t offset_;
  uint64_t dtype_;
  std::vector<int64_t> sizes_;
  std::vector<int64_t> strides_;
};

// An object that lacks this attribute passes. One that has it fails, or is judged by a function.
class Unflagged : public Guard {
 public:
  explicit Unflagged(Arguments arguments) : flag_(arguments.text(0)), otherwise_(arguments.object(1)) {}
  bool holds(PyObject* value, Scope& /*scope*/) const override {
    if (lacks_attribute(value, flag_)) return true;
    return otherwise_ != Py_None && attempt_truth(PyObject_CallOneArg(otherwise_, value));
  }
  bool observe(Seen value, Evidence& evidence) const override {
    return observe_absence(value, flag_, evidence);
  }
  bool observed_verdict(Seen /*value*/, Scope& /*scope*/) const override { return true; }

 private:
  PyObject* flag_;
  PyObject* otherwise_;
};

// A tensor's own `__dict__` lacks this name. Most tensors have no dict, and this does not give them one.
class NoOwnAttribute : public Guard {
 public:
  explicit NoOwnAttribute(Arguments arguments) : name_(arguments.text(0)) {}
  bool holds(PyObject* value, Scope& /*scope*/) const override {
    PyObject** slot = is_tensor(value) ? _PyObject_GetDictPtr(value) : nullptr;
    const Ref attributes = Ref::borrow(slot == nullptr ? nullptr : *slot);
    return !attributes || attempt_is(PyDict_Contains(attributes.get(), name_), false);
  }
  bool observe(Seen value, Evidence& evidence) const override {
    const auto attributes = is_tensor(value.object) ? evidence.instance_dict(value, true) : std::nullopt;
    if (!attributes) return false;
    if (attributes->object == nullptr) return true;
    evidence.known_dict(*attributes);
    return evidence.dict_item(*attributes, name_).has_value();
  }

 private:
  PyObject* name_;
};

// A DispatchKeySet, as the calling thread sees it.
class DispatchKeys : public Guard {
 public:
  explicit DispatchKeys(Arguments arguments) : keys_(arguments.bits(0)) {}
  bool holds(PyObject* value, Scope& scope) const override {
    const Ref keys = attempt(PyObject_CallMethodNoArgs(value, TRIPGUARD_NAME("raw_repr")));
    return keys && PyLong_Check(keys.get()) &&
           scope.key_filter().apply_to_set(PyLong_AsUnsignedLongLongMask(keys.get())) == keys_;
  }

 private:
  uint64_t keys_;
};

const Registration kKinds{
    maker<TensorMatch>("tensor"),       maker<DataPointer>("data_pointer"),
    maker<TensorPlace>("tensor_place"), maker<NoOwnAttribute>("no_own_attribute"),
    maker<Unflagged>("unflagged"),      maker<DispatchKeys>("dispatch_keys"),
};

}  // namespace

}  // namespace tripguard
