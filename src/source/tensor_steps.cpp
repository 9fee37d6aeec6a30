// Steps from a tensor to its properties.
#include "source/step.h"
#include "tensor/tensor.h"

namespace tripguard {
namespace {

class Grad : public Step {
 public:
  Ref fetch(PyObject* parent, Scope& /*scope*/) const override {
    const TensorView tensor(parent);
    PyObject* gradient = tensor ? tensor.grad() : nullptr;
    return gradient != nullptr ? Ref::borrow(gradient) : read_publicly(parent, TRIPGUARD_NAME("grad"));
  }
  std::optional<Seen> observe(Seen parent, Evidence& evidence) const override {
    const TensorView tensor(parent.object);
    return tensor ? tensor.observe_grad(tensor.observe(parent, evidence), evidence) : std::nullopt;
  }
};

// An integer that is one word of a plain tensor.
class TensorWord : public Step {
 public:
  Ref fetch(PyObject* parent, Scope& /*scope*/) const override {
    const TensorView tensor(parent);
    if (!tensor.is_plain()) return read_publicly(parent, property_, argument_);
    const int64_t* word = locate(tensor);
    return word == nullptr ? Ref() : Ref::checked(PyLong_FromLongLong(*word));
  }
  std::optional<Seen> observe(Seen parent, Evidence& evidence) const override {
    const TensorView tensor(parent.object);
    if (!tensor.is_plain() || tensor.rank() > TensorView::kInlineRank) return std::nullopt;
    const int64_t* word = locate(tensor);
    if (word == nullptr) return std::nullopt;
    const uint32_t level = tensor.observe(parent, evidence);
    tensor.observe_plainness(level, evidence);
    evidence.poll(word, level, Cause::tensor);
    return evidence.own(Ref::checked(PyLong_FromLongLong(*word)));
  }

 protected:
  TensorWord(PyObject* property, PyObject* argument) : property_(property), argument_(argument) {}

 private:
  [[nodiscard]] virtual const int64_t* locate(const TensorView& tensor) const = 0;
  PyObject* property_;
  PyObject* argument_;
};

template <bool is_size>
class Dimension : public TensorWord {
 public:
  explicit Dimension(Arguments arguments)
      : TensorWord(is_size ? TRIPGUARD_NAME("size") : TRIPGUARD_NAME("stride"), arguments.object(0)),
        index_(arguments.integer(0)) {}

 private:
  [[nodiscard]] const int64_t* locate(const TensorView& tensor) const override {
    const int64_t index = index_ < 0 ? index_ + tensor.rank() : index_;
    if (index < 0 || index >= tensor.rank()) return nullptr;
    return (is_size ? tensor.sizes() : tensor.strides()) + index;
  }
  int64_t index_;
};

class StorageOffset : public TensorWord {
 public:
  StorageOffset() : TensorWord(TRIPGUARD_NAME("storage_offset"), nullptr) {}

 private:
  [[nodiscard]] const int64_t* locate(const TensorView& tensor) const override {
    return tensor.storage_offset();
  }
};

// The address of the tensor's StorageImpl: equal for tensors that are views of one storage.
class Storage : public Step {
 public:
  Ref fetch(PyObject* parent, Scope& /*scope*/) const override {
    const TensorView tensor(parent);
    return tensor ? address(tensor) : read_publicly(parent, TRIPGUARD_NAME("storage"));
  }
  std::optional<Seen> observe(Seen parent, Evidence& evidence) const override {
    const TensorView tensor(parent.object);
    if (!tensor) return std::nullopt;
    tensor.observe_storage(tensor.observe(parent, evidence), evidence);
    return evidence.own(address(tensor));
  }

 private:
  static Ref address(const TensorView& tensor) {
    return Ref::checked(PyLong_FromUnsignedLongLong(address_of(tensor.storage())));
  }
};

const Registration kKinds{
    maker<Grad>("grad"),
    maker<Dimension<true>>("size"),
    maker<Dimension<false>>("stride"),
    maker<StorageOffset>("storage_offset"),
    maker<Storage>("storage"),
};

}  // namespace

}  // namespace tripguard
