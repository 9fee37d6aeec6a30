#include "capture/capture.h"

#include <algorithm>
#include <mutex>
#include <unordered_set>

#include "base/cpython.h"
#include "tensor/tensor.h"

namespace tripguard {
namespace {

struct TextHash {
  using is_transparent = void;  // NOLINT(readability-identifier-naming): the standard's name
  size_t operator()(std::string_view text) const { return std::hash<std::string_view>()(text); }
};
using Texts = std::unordered_set<std::string, TextHash, std::equal_to<>>;

// NOLINTNEXTLINE(bugprone-unchecked-optional-access): no recording starts without a layout
const TensorLayout& layout() { return *state.tensors.layout; }

// The device's type follows the dtype, and is 0 for the CPU.
bool is_on_host(const char* tensor) { return tensor[layout().traits + sizeof(uint16_t)] == 0; }

const char* storage_of(const char* tensor) {
  return *reinterpret_cast<const char* const*>(tensor + layout().storage);
}

Capture::Extent extent_of(const char* tensor) {
  const uint64_t traits = read_word(tensor + layout().traits);
  if ((traits & layout().custom_traits) != 0) return {static_cast<uint16_t>(traits), 0, INT64_MAX};
  const auto* rank = reinterpret_cast<const int64_t*>(tensor + layout().rank);
  const bool is_inline = *rank <= TensorView::kInlineRank;
  const int64_t* sizes = is_inline ? rank + 1 : *reinterpret_cast<const int64_t* const*>(rank + 1);
  const int64_t* strides = sizes + std::max(*rank, TensorView::kInlineRank);
  const auto begin = static_cast<int64_t>(read_word(tensor + layout().storage_offset));
  int64_t end = begin + 1;
  for (int64_t i = 0; i < *rank; ++i) end += (sizes[i] - 1) * strides[i];
  return {static_cast<uint16_t>(traits), begin, end};
}

bool is_allocation(std::string_view name) { return name.starts_with("aten::empty"); }

bool has_text(PyObject* arguments, PyObject* text) {
  const std::span all(PySequence_Fast_ITEMS(arguments), static_cast<size_t>(Py_SIZE(arguments)));
  return std::ranges::any_of(
      all, [&](PyObject* it) { return PyUnicode_CheckExact(it) && PyUnicode_Compare(it, text) == 0; });
}

// Whether these guards on a module, or those on its `__dict__`, are about calling it.
bool guards_a_call(const Node& node, bool is_the_module = true) {
  const auto is_about_calls = [](const Kind& kind) {
    return has_text(kind.arguments(), TRIPGUARD_NAME("forward")) ||
           has_text(kind.arguments(), TRIPGUARD_NAME("_forward_hooks"));
  };
  return std::ranges::any_of(node.guards, [&](const auto& guard) { return is_about_calls(*guard); }) ||
         std::ranges::any_of(node.edges, [&](const Node::Edge& edge) {
           return is_about_calls(*edge.step) ||
                  (is_the_module && edge.step->name() == "instance_dict" && guards_a_call(*edge.node, false));
         });
}

}  // namespace

// This is no part of `state`, since operators run without the GIL. `active` changes only under both the GIL
// and the lock, so either is enough to read it. Whoever holds the lock must not wait for the GIL.
struct Capture::Shared {
  std::mutex lock;
  std::vector<Capture*> active;
  Texts users;
  Texts idle_operators;
  PyTypeObject* module_class = nullptr;
  PyObject* custom_kernel = nullptr;
  std::unordered_map<PyObject*, uint8_t> methods;  // by interned name
};

Capture::Shared& Capture::shared() {
  static auto* const kShared = new Shared();
  return *kShared;
}

void Capture::configure(Rules rules) {
  const std::scoped_lock held(shared().lock);
  shared().module_class = as_type(Py_NewRef(rules.module_class));
  shared().custom_kernel = Py_NewRef(rules.custom_kernel);
  shared().idle_operators = {rules.idle_operators.begin(), rules.idle_operators.end()};
  for (const auto& [name, use] : rules.methods) {
    shared().methods[Ref::checked(PyUnicode_InternFromString(name.c_str())).release()] = use;
  }
}

Capture::Capture(bool is_probe, bool has_pool)
    : is_probe_(is_probe),
      has_pool_(has_pool),
      number_(is_probe ? std::nullopt : operators::current_capture()) {
  if (!state.tensors.layout || shared().module_class == nullptr) raise(PyExc_RuntimeError, "not connected");
  state.evaluator->frame_listener = on_frame;
  state.evaluator->entry_listener = on_entry;
  evaluator_.emplace();
  sees_frames = evaluator::put_in_place();
  if (shared().active.empty()) operators::listen({on_start, on_return});
  const std::scoped_lock held(shared().lock);
  shared().active.push_back(this);
}

void Capture::stop() {
  if (!evaluator_) return;
  {
    const std::scoped_lock held(shared().lock);
    std::erase(shared().active, this);
  }
  if (shared().active.empty()) {
    operators::stop_listening();
    state.evaluator->frame_listener = nullptr;
    state.evaluator->entry_listener = nullptr;
  }
  evaluator_.reset();
}

Capture* Capture::current() {
  const std::vector<Capture*>& active = shared().active;
  const auto own = std::ranges::find(active.rbegin(), active.rend(), std::this_thread::get_id(),
                                     [](const Capture* it) { return it->thread_; });
  Capture* of_thread = own == active.rend() ? nullptr : *own;
  if (of_thread != nullptr && active.size() == 1) return of_thread;
  // A thread that has nothing to do with a probe must not be made to start CUDA.
  if (std::ranges::none_of(active, [](const Capture* it) { return it->number_.has_value(); })) {
    return of_thread;
  }
  const auto capture = operators::current_capture();
  const auto found = std::ranges::find(active, capture, [](const Capture* it) { return it->number_; });
  return capture && found != active.end() ? *found : of_thread;
}

// `user` is empty for a result.
void Capture::note_tensor(const char* impl, std::string_view user, bool counts_host) {
  const char* storage = storage_of(impl);
  const uint64_t elements = read_word(impl + layout().storage_offset + sizeof(int64_t));
  const bool is_host = is_on_host(impl) && !is_probe_;
  if (storage == nullptr || elements == 0 || (is_host && !counts_host)) return;
  const uint64_t data = WeakStorage::data_of(storage);
  if (data == 0) return;  // a wrapper: its operators come back with the tensors inside it

  const auto latest = latest_.find(storage);
  Memory* known = latest != latest_.end() && latest->second->data == data ? latest->second : nullptr;
  if (known == nullptr) {
    const auto tenure = WeakStorage::tenure_of(storage);
    Memory* unused = nullptr;
    Memory*& first = tenure == WeakStorage::Tenure::owned ? first_owner_[data] : unused;
    // Most arguments are the capture's temporaries. One at an address that was freed during the capture is
    // new, and had it come from outside the pool, it would have been noted as a result.
    if (first != nullptr && !first->storage.is_alive() && !user.empty()) return;
    memories.push_back(
        {WeakStorage(storage), data, WeakStorage::bytes_of(storage), tenure, is_host, user.empty()});
    known = latest_[storage] = &memories.back();
    if (first == nullptr) first = known;
  }
  if (user.empty()) return;
  const Extent extent = extent_of(impl);
  if (known->used.empty() || known->used.back() != extent) known->used.push_back(extent);
  if (known->user != nullptr) return;
  const auto found = shared().users.find(user);
  known->user = &*(found != shared().users.end() ? found : shared().users.emplace(user).first);
}

bool Capture::has_passed_over(PyObject* tensor) const {
  const TensorView view(tensor);
  const auto known = view ? latest_.find(view.storage()) : latest_.end();
  if (known == latest_.end()) return false;
  const Extent own = extent_of(view.impl());
  return std::ranges::all_of(known->second->used, [&](const Extent& it) {
    return it.dtype == own.dtype && (it.end <= own.begin || own.end <= it.begin);
  });
}

bool Capture::on_start(const void* call, std::string_view name, std::span<const operators::Value> arguments) {
  const std::scoped_lock held(shared().lock);
  Capture* recording = shared().idle_operators.contains(name) ? nullptr : current();
  if (recording == nullptr) return false;
  // A graph reads host memory only to copy it to or from the device. Other operators read it at once.
  bool is_transfer = false;
  if (name == "aten::copy_") {
    operators::each_tensor(arguments, [&](const char* impl) { is_transfer |= !is_on_host(impl); });
  }
  operators::each_tensor(arguments,
                         [&](const char* impl) { recording->note_tensor(impl, name, is_transfer); });
  // What the capturing stream allocates will be known by its address.
  const bool is_pooled = recording->has_pool_ && !is_allocation(name) && recording->number_ &&
                         operators::current_capture() == recording->number_;
  // A result of PyTorch's own that was no argument is new. Another library could return a tensor that it
  // keeps.
  if (is_pooled || !name.starts_with("aten::")) return false;
  recording->known_at_start_[call] = recording->memories.size();
  return true;
}

void Capture::on_return(const void* call, std::string_view name, std::span<const operators::Value> results) {
  const std::scoped_lock held(shared().lock);
  Capture* recording = current();
  if (recording == nullptr) return;
  const auto start = recording->known_at_start_.extract(call);
  if (!start) return;
  operators::each_tensor(results,
                         [&](const char* impl) { recording->note_tensor(impl, {}, is_allocation(name)); });
  // The operators that this one called have had its results and its scratch space as their arguments.
  for (size_t i = start.mapped(); i < recording->memories.size(); ++i) {
    Memory& memory = recording->memories[i];
    memory.is_new |= !memory.storage.is_alive();
    operators::each_tensor(
        results, [&](const char* impl) { memory.is_new |= storage_of(impl) == memory.storage.impl(); });
  }
}

void Capture::note_launch(std::string_view name, std::span<PyObject* const> values) {
  const std::scoped_lock held(shared().lock);
  Capture* recording = current();
  for (PyObject* value : values) {
    const TensorView tensor(value);
    if (recording != nullptr && tensor) recording->note_tensor(tensor.impl(), name, true);
  }
}

// The arguments of a Python function, or the lists among them.
void Capture::note_tensors_in(PyObject* value, std::string_view user, int depth) {
  if (const TensorView tensor(value); tensor) {
    note_tensor(tensor.impl(), user, false);
  } else if (depth > 0 && (PyTuple_Check(value) || PyList_Check(value))) {
    for (Py_ssize_t i = 0; i < Py_SIZE(value); ++i) {
      note_tensors_in(PySequence_Fast_ITEMS(value)[i], user, depth - 1);
    }
  } else if (depth > 0 && PyDict_Check(value)) {
    PyObject* item = nullptr;
    for (Py_ssize_t cursor = 0; PyDict_Next(value, &cursor, nullptr, &item) != 0;) {
      note_tensors_in(item, user, depth - 1);
    }
  }
}

void Capture::note_module(PyObject* module, uint8_t uses) {
  Module& known = modules[module];
  if (!known.reference || cpython::referent(known.reference.get()) != module) {
    const cpython::CollectorPause pause;
    known = {Ref::steal(PyWeakref_NewRef(module, nullptr))};
  }
  known.uses |= uses;
  if (known.reference) return;
  PyErr_Clear();
  modules.erase(module);
}

void Capture::on_frame(_PyInterpreterFrame* frame) noexcept {
  const auto& code = *reinterpret_cast<PyCodeObject*>(cpython::code_of(frame));
  if (cpython::code_of(frame) == shared().custom_kernel) {
    const std::scoped_lock held(shared().lock);
    Capture* recording = current();
    for (PyObject* value : cpython::parameters_of(frame)) {
      if (recording != nullptr) recording->note_tensors_in(value, "a custom operator", 2);
    }
  }
  if (code.co_argcount == 0 || PyErr_Occurred() != nullptr) return;
  PyObject* first = cpython::slots_of(frame, 0, 1)[0];
  if (first == nullptr || PyObject_TypeCheck(first, shared().module_class) == 0) return;
  if (Capture* recording = current()) {
    const auto method = shared().methods.find(code.co_name);
    recording->note_module(first, kRead | (method == shared().methods.end() ? 0 : method->second));
  }
}

// Compiled code starts no frame for the modules that it has inlined, but its guards lead to each.
void Capture::on_entry(const Tree& tree, Scope& scope) {
  if (current() == nullptr) return;
  scope.set_torch_function_off(true);
  note_modules_in(*tree.root, Py_None, scope);
}

void Capture::note_modules_in(const Node& node, PyObject* value, Scope& scope) {
  if (PyObject_TypeCheck(value, shared().module_class) != 0) {
    // A step may have run Python, and so ended the recording.
    if (Capture* recording = current())
      recording->note_module(value, guards_a_call(node) ? kRead | kRan : kRead);
  }
  for (const Node::Edge& edge : node.edges) {
    const Ref part = edge.step->fetch(value, scope);
    if (part && !is_tensor(part.get())) note_modules_in(*edge.node, part.get(), scope);
  }
}

}  // namespace tripguard
