// Guards on how and where a tensor lies in memory. They are about the tensor alone, whatever thread asks.
//
// The first argument of each is a function that gives the same verdict through the public API.
#include <vector>

#include "guard/guard.h"
#include "tensor/tensor.h"

namespace tripguard {
namespace {

[[gnu::cold]] bool holds_publicly(PyObject* check, PyObject* value, PyObject* expected) {
  return is_tensor(value) && attempt_truth(PyObject_CallFunctionObjArgs(check, value, expected, nullptr));
}

// After the function and what it expects: dispatch keys, dtype, device index, requires_grad, and the sizes
// followed by the strides, where None may be anything.
class TensorMetadata : public Guard {
 public:
  explicit TensorMetadata(Arguments arguments)
      : check_(arguments.callable(0)),
        expected_(arguments.object(1)),
        header_{arguments.bits(2), arguments.bits(3), arguments.integer(4),
                static_cast<int64_t>(arguments.tuple(6).size() / 2)},
        requires_grad_(arguments.flag(5)) {
    const Arguments extents = arguments.tuple(6);
    for (int64_t i = 0; i < 2 * header_.rank; ++i) {
      const auto index = static_cast<size_t>(i);
      if (extents.object(index) == Py_None) continue;
      (i < header_.rank ? sizes_ : strides_).push_back({i % header_.rank, extents.integer(index)});
    }
  }

  bool holds(PyObject* value, Scope& /*scope*/) const override {
    const TensorView tensor(value);
    if (!tensor.is_plain()) return holds_publicly(check_, value, expected_);
    if (Header{tensor.keys(), tensor.dtype(), tensor.device_index(), tensor.rank()} != header_ ||
        !fit(sizes_, tensor.sizes()) || !fit(strides_, tensor.strides())) {
      return false;
    }
    const auto requires_grad = tensor.requires_grad();
    return requires_grad ? *requires_grad == requires_grad_ : holds_publicly(check_, value, expected_);
  }

  bool observe(Seen value, Evidence& evidence) const override {
    const TensorView tensor(value.object);
    if (!tensor.is_plain() || tensor.rank() != header_.rank || header_.rank > TensorView::kInlineRank ||
        !tensor.requires_grad().has_value()) {
      return false;
    }
    const uint32_t level = tensor.observe(value, evidence);
    tensor.observe_metadata(level, mask(sizes_), mask(strides_), evidence);
    tensor.observe_requires_grad(level, evidence);
    return true;
  }

 private:
  struct Header {
    uint64_t keys;
    uint64_t dtype;
    int64_t device_index;
    int64_t rank;
    bool operator==(const Header&) const = default;
  };
  struct Extent {
    int64_t dimension;
    int64_t value;
  };

  static bool fit(const std::vector<Extent>& fixed, const int64_t* actual) {
    return std::ranges::all_of(fixed, [&](Extent it) { return actual[it.dimension] == it.value; });
  }
  static unsigned mask(const std::vector<Extent>& fixed) {
    unsigned bits = 0;
    for (const Extent& it : fixed) bits |= 1U << static_cast<unsigned>(it.dimension);
    return bits;
  }

  PyObject* check_;
  PyObject* expected_;
  Header header_;
  bool requires_grad_;
  std::vector<Extent> sizes_;
  std::vector<Extent> strides_;
};

// After the function: `data_ptr()`, a dtype and the size of its elements. Other dtypes go to the function.
class DataPointer : public Guard {
 public:
  explicit DataPointer(Arguments arguments)
      : check_(arguments.callable(0)),
        expected_(arguments.object(1)),
        address_(arguments.bits(1)),
        dtype_(arguments.bits(2)),
        element_size_(arguments.bits(3)) {}

  bool holds(PyObject* value, Scope& /*scope*/) const override {
    const TensorView tensor(value);
    if (!is_readable(tensor)) return holds_publicly(check_, value, expected_);
    const auto offset = static_cast<uint64_t>(tensor.storage_offset()[0]);
    const int64_t elements = tensor.storage_offset()[1];
    // NOLINTNEXTLINE(bugprone-unchecked-optional-access): the view is true
    const uint64_t start = read_word(tensor.storage() + tensors.layout->data);
    return address_ == (elements == 0 ? 0 : start + (offset * element_size_));
  }

  bool observe(Seen value, Evidence& evidence) const override {
    const TensorView tensor(value.object);
    if (!is_readable(tensor)) return false;
    tensor.observe_data(tensor.observe(value, evidence), evidence);
    return true;
  }

 private:
  [[nodiscard]] bool is_readable(const TensorView& tensor) const {
    return tensor.is_plain() && tensor.dtype() == dtype_ && tensor.storage() != nullptr;
  }

  PyObject* check_;
  PyObject* expected_;
  uint64_t address_;
  uint64_t dtype_;
  uint64_t element_size_;
};

constexpr std::array kMakers = {
    maker<TensorMetadata>("tensor_metadata"),
    maker<DataPointer>("data_pointer"),
};

}  // namespace

std::span<const Kind::Maker> memory_guards() { return kMakers; }

}  // namespace tripguard
