// What a captured CUDA graph assumes.
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unordered_map.h>

#include "base/cpython.h"
#include "capture/capture.h"
#include "python/bindings.h"
#include "tensor/tensor.h"

namespace tripguard {
namespace {

using Range = std::pair<uint64_t, uint64_t>;

// NOLINTNEXTLINE(performance-no-int-to-ptr)
const char* pointer_from(uint64_t address) { return reinterpret_cast<const char*>(address); }

// `pool` is sorted.
bool lies_in(const std::vector<Range>& pool, uint64_t address) {
  const auto after = std::ranges::upper_bound(pool, address, {}, &Range::first);
  return after != pool.begin() && address < std::prev(after)->second;
}

nb::list used_outside(const Capture& recording, std::vector<Range> pool) {
  std::ranges::sort(pool);
  nb::list rows;
  for (const Capture::Memory& it : recording.memories) {
    if (it.user == nullptr || lies_in(pool, it.data)) continue;
    rows.append(nb::make_tuple(address_of(it.storage.impl()), it.data, it.bytes, static_cast<int>(it.tenure),
                               it.is_on_host, it.is_new, it.storage.is_alive(), *it.user));
  }
  return rows;
}

nb::tuple tuple_of(const int64_t* numbers, int64_t count) {
  Ref made = Ref::checked(PyTuple_New(count));
  for (int64_t i = 0; i < count; ++i) {
    PyTuple_SET_ITEM(made.get(), i, Ref::checked(PyLong_FromLongLong(numbers[i])).release());
  }
  return nb::steal<nb::tuple>(made.release());
}

nb::object place_of(nb::handle value) {
  const TensorView it(value.ptr());
  if (!it.is_plain() || it.storage() == nullptr) return nb::none();
  return nb::make_tuple(address_of(it.storage()), *it.storage_offset(), it.dtype(),
                        tuple_of(it.sizes(), it.rank()), tuple_of(it.strides(), it.rank()));
}

nb::object memory_of(nb::handle value) {
  const TensorView tensor(value.ptr());
  const char* it = tensor ? tensor.storage() : nullptr;
  if (it == nullptr) return nb::none();
  return nb::make_tuple(address_of(it), WeakStorage::data_of(it), WeakStorage::bytes_of(it),
                        static_cast<int>(WeakStorage::tenure_of(it)));
}

// Before CPython 3.13, reading `f_locals` leaves a copy in the frame, which would keep deleted values alive.
nb::list stack_variables() {
  const cpython::CollectorPause pause;
  nb::list frames;
  for (Ref next = Ref::borrow(as_object(PyEval_GetFrame())); next;) {
    auto* frame = reinterpret_cast<PyFrameObject*>(next.get());
    // A frame object starts with its caller, and then the interpreter's frame.
    auto* running = reinterpret_cast<_PyInterpreterFrame* const*>(next.get() + 1)[1];
    const auto& code = *reinterpret_cast<PyCodeObject*>(cpython::code_of(running));
    const auto slots = cpython::slots_of(running, 0, static_cast<size_t>(code.co_nlocalsplus));
    nb::dict variables;
    for (size_t i = 0; i < slots.size(); ++i) {
      PyObject* value = slots[i] != nullptr && PyCell_Check(slots[i]) ? PyCell_GET(slots[i]) : slots[i];
      if (value != nullptr) variables[PyTuple_GET_ITEM(code.co_localsplusnames, i)] = nb::handle(value);
    }
    frames.append(nb::make_tuple(nb::handle(next.get()), variables));
    next = Ref::steal(as_object(PyFrame_GetBack(frame)));
  }
  return frames;
}

void bind_recording(nb::module_& module) {
  nb::class_<Capture>(module, "Recording")
      .def(nb::init<bool, bool>())
      .def("stop", &Capture::stop)
      .def_ro("sees_frames", &Capture::sees_frames)
      .def("used_outside", &used_outside)
      .def("has_passed_over",
           [](const Capture& self, nb::handle it) { return self.has_passed_over(it.ptr()); })
      .def("modules", [](const Capture& self) {
        nb::list rows;
        for (const auto& [address, it] : self.modules) {
          const nb::object alive = nb::borrow(cpython::referent(it.reference.get()));
          if (!alive.is_none()) rows.append(nb::make_tuple(alive, it.uses));
        }
        return rows;
      });
  module.def("connect_captures",
             [](const nb::type_object& module_class, std::vector<std::string> idle_operators,
                std::unordered_map<std::string, uint8_t> methods, nb::handle custom_kernel) {
               Capture::configure({as_type(module_class.ptr()), std::move(idle_operators), std::move(methods),
                                   custom_kernel.ptr()});
               const char* missing = operators::connect();
               return missing == nullptr ? std::nullopt : std::optional<std::string>(missing);
             });
  module.def("knows_operator_records", [](const nb::callable& probe) {
    const auto call = [](void* function) {
      Py_XDECREF(PyObject_CallNoArgs(static_cast<PyObject*>(function)));
    };
    const bool is_known = operators::has_known_layout(call, probe.ptr());
    if (PyErr_Occurred() != nullptr) throw PythonError();
    return is_known;
  });
  module.def("note_launch", [](std::string_view name, const nb::tuple& values) {
    Capture::note_launch(name, {PySequence_Fast_ITEMS(values.ptr()), values.size()});
  });
}

}  // namespace

void bind_captures(nb::module_& module) {
  bind_recording(module);
  using Row = std::tuple<uint64_t, uint64_t, uint64_t>;
  nb::class_<Storages>(module, "Storages")
      .def("__init__",
           [](Storages* self, const std::vector<Row>& rows) {
             new (self) Storages();
             for (const auto& [impl, data, bytes] : rows) self->add(pointer_from(impl), data, bytes);
           })
      .def("holds", &Storages::holds)
      .def("now", [](const Storages& self, size_t index) {
        const WeakStorage& it = self.at(index);
        return nb::make_tuple(it.is_alive(), WeakStorage::data_of(it.impl()),
                              WeakStorage::bytes_of(it.impl()));
      });
  module.def("place_of", &place_of, nb::arg().none());
  module.def(
      "storage_of",
      [](nb::handle value) {
        const TensorView tensor(value.ptr());
        return tensor ? address_of(tensor.storage()) : 0;
      },
      nb::arg().none());
  module.def("memory_of", &memory_of, nb::arg().none());
  module.def("stack_variables", &stack_variables);
}

}  // namespace tripguard
