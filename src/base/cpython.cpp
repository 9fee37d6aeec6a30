#include "base/cpython.h"

#include <algorithm>
#include <utility>

#include "base/shared.h"
#include "base/state.h"

namespace tripguard::cpython {
namespace {

// The head of PyDictKeysObject.
struct DictKeys {
  Py_ssize_t owners;
  uint8_t log2_size;
  uint8_t log2_index_bytes;
  uint8_t kind;  // 0 if a key can be of any type
  uint32_t version;
  Py_ssize_t usable;
  Py_ssize_t entries;  // deleted ones included
};

const DictKeys& keys_of(PyObject* dict) {
  return *reinterpret_cast<const DictKeys*>(reinterpret_cast<PyDictObject*>(dict)->ma_keys);
}

// The hash table follows the head, and the entries follow the table.
const char* table_of(const DictKeys& keys) { return reinterpret_cast<const char*>(&keys + 1); }

template <typename Entry>
const Entry* entries_of(const DictKeys& keys) {
  return reinterpret_cast<const Entry*>(table_of(keys) + (size_t{1} << keys.log2_index_bytes));
}

struct TextEntry {
  PyObject* key;
  PyObject* value;
};

struct GeneralEntry {
  Py_hash_t hash;
  PyObject* key;
  PyObject* value;
};

int64_t index_in(const DictKeys& keys, size_t bucket) {
  switch (keys.log2_index_bytes - keys.log2_size) {
    case 0:
      return reinterpret_cast<const int8_t*>(table_of(keys))[bucket];
    case 1:
      return reinterpret_cast<const int16_t*>(table_of(keys))[bucket];
    case 2:
      return reinterpret_cast<const int32_t*>(table_of(keys))[bucket];
    default:
      return reinterpret_cast<const int64_t*>(table_of(keys))[bucket];
  }
}

// Follows CPython's probe sequence for a hash. The dict must not be empty.
class Probing {
 public:
  Probing(const DictKeys& keys, Py_hash_t hash)
      : keys_(keys), perturbation_(static_cast<size_t>(hash)), bucket_(perturbation_ & mask()) {}
  // Negative for an entry that has been deleted.
  [[nodiscard]] int64_t index() const { return index_in(keys_, bucket_); }
  [[nodiscard]] bool is_over() const { return index() == -1; }
  void advance() {
    perturbation_ >>= 5U;
    bucket_ = ((bucket_ * 5) + perturbation_ + 1) & mask();
  }

 private:
  [[nodiscard]] size_t mask() const { return (size_t{1} << keys_.log2_size) - 1; }

  const DictKeys& keys_;
  size_t perturbation_;
  size_t bucket_;
};

std::vector<int64_t> probed_entries(const DictKeys& keys, Py_hash_t hash) {
  std::vector<int64_t> found;
  for (Probing probing(keys, hash); !probing.is_over(); probing.advance()) {
    if (probing.index() >= 0) found.push_back(probing.index());
  }
  return found;
}

Py_hash_t hash_of_text(PyObject* text) {
  const Py_hash_t known = reinterpret_cast<PyASCIIObject*>(text)->hash;
  return known != -1 ? known : PyObject_Hash(text);
}

// In a dict with only strings for keys. One that shares its keys has its values apart, and null for a key
// that it lacks.
PyObject* value_at(PyObject* dict, int64_t index) {
  constexpr int64_t kValuesHeader = PY_VERSION_HEX < 0x030D0000 ? 0 : 1;
  const auto* apart = reinterpret_cast<PyObject* const*>(reinterpret_cast<PyDictObject*>(dict)->ma_values);
  return apart != nullptr ? apart[kValuesHeader + index] : entries_of<TextEntry>(keys_of(dict))[index].value;
}

bool finds_value(PyObject* dict, const char* key) {
  const Ref text = Ref::checked(PyUnicode_FromString(key));
  return std::ranges::any_of(value_slots(dict, PyObject_Hash(text.get())), [&](PyObject* const* slot) {
    return *slot == PyDict_GetItem(dict, text.get());
  });
}

// A custom mro() can name classes that are not ancestors, and their changes do not reach the tag.
bool inherits_whole_mro(PyTypeObject* type) {
  PyObject** mro = PySequence_Fast_ITEMS(type->tp_mro);
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(type->tp_mro); ++i) {
    const auto derives = [&](PyObject* heir) {
      PyObject* bases = as_type(heir)->tp_bases;
      if (bases == nullptr) return as_object(as_type(heir)->tp_base) == mro[i];  // a builtin, from 3.12
      return std::count(PySequence_Fast_ITEMS(bases), PySequence_Fast_ITEMS(bases) + Py_SIZE(bases),
                        mro[i]) != 0;
    };
    if (mro[i] != as_object(type) && is_heap_type(as_type(mro[i])) && !std::any_of(mro, mro + i, derives))
      return false;
  }
  return true;
}

// The places of some words in the header of a frame, which the local variables follow.
constexpr bool kHasOldFrames = PY_VERSION_HEX < 0x030C0000;
constexpr size_t kFrameCode = kHasOldFrames ? 4 : 0;
constexpr size_t kFrameFunction = kHasOldFrames ? 0 : 2;
constexpr size_t kFrameGlobals = kFrameFunction + 1;
constexpr size_t kFrameBuiltins = kFrameGlobals + 1;
constexpr size_t kFrameHeader = PY_VERSION_HEX < 0x030E0000 ? 9 : 10;

// From 3.14 the low bits of a reference in a frame are tags. With both set it is no object but a number, such
// as the index of a loop on 3.15, and this gives null.
PyObject* frame_word(const void* frame, size_t index) {
  constexpr uintptr_t kTags = 3;
  const uintptr_t word = static_cast<const uintptr_t*>(frame)[index];
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return (word & kTags) == kTags ? nullptr : reinterpret_cast<PyObject*>(word & ~kTags);
}

constexpr const char* kProbes = R"(
from collections import OrderedDict
class Hooked:
    def __getattr__(self, name): ...
class Intercepted:
    def __getattribute__(self, name): ...
Intercepted().anything
getter = vars(Hooked)["__dict__"]
texts, mixed, ordered = {"a": 1, "b": 2}, {"a": 1, 2: 2, 3: 3}, OrderedDict(a=1, b=2)
del mixed[2]
ordered.move_to_end("a")
items = (1, 2, 3)
iterator = iter(items)
next(iterator)
def function(): pass
sharer = Hooked()
sharer.first, sharer.second = texts, mixed
shared = vars(sharer)
)";

}  // namespace

void initialise() {
#ifndef Py_GIL_DISABLED
  const Ref scope = Ref::checked(Py_BuildValue("{ss}", "__name__", "tripguard._core"));
  Ref::checked(PyRun_String(kProbes, Py_file_input, scope.get(), scope.get()));
  const auto probe = [&](const char* name) { return PyDict_GetItemString(scope.get(), name); };
  state.getattr_dispatchers = {as_type(probe("Hooked"))->tp_getattro,
                               as_type(probe("Intercepted"))->tp_getattro};
  state.instance_dict_getter = reinterpret_cast<PyGetSetDescrObject*>(probe("getter"))->d_getset->get;
  state.function_vectorcall = reinterpret_cast<PyFunctionObject*>(probe("function"))->vectorcall;

  const auto* ordered = reinterpret_cast<OrderedDict*>(probe("ordered"));
  const auto* iterator = reinterpret_cast<TupleIterator*>(probe("iterator"));
  const size_t moves = ordered->state;
  Ref::checked(PyObject_CallMethod(probe("ordered"), "move_to_end", "s", "b"));
  if (has_only_text_keys(probe("texts")) && !has_only_text_keys(probe("mixed")) &&
      keys_of(probe("mixed")).entries == 3 && ordered->state > moves && ordered->state < moves + 4 &&
      ordered->first->next == ordered->last && iterator->index == 1 && iterator->tuple == probe("items") &&
      finds_value(probe("texts"), "b") && finds_value(probe("mixed"), "a") &&
      RepeatedLookup().find(probe("shared"), TRIPGUARD_NAME("second")) == probe("mixed")) {
    return;
  }
#endif
  raise(PyExc_ImportError, "Tripguard does not know the object layouts of this build of Python");
}

bool assign_version_tag(PyTypeObject* type) {
  if (!inherits_whole_mro(type)) return false;
#if PY_VERSION_HEX >= 0x030C0000
  return PyUnstable_Type_AssignVersionTag(type) != 0 && type->tp_version_tag != 0;
#else
  _PyType_Lookup(type, TRIPGUARD_NAME("__class__"));
  return PyType_HasFeature(type, Py_TPFLAGS_VALID_VERSION_TAG) != 0 && type->tp_version_tag != 0;
#endif
}

bool has_only_text_keys(PyObject* dict) { return keys_of(dict).kind != 0; }

std::vector<PyObject* const*> value_slots(PyObject* dict, Py_hash_t hash) {
  std::vector<PyObject* const*> slots;
  if (PyDict_GET_SIZE(dict) == 0 || reinterpret_cast<PyDictObject*>(dict)->ma_values != nullptr) return slots;
  const DictKeys& keys = keys_of(dict);
  for (const int64_t index : probed_entries(keys, hash)) {
    slots.push_back(has_only_text_keys(dict) ? &entries_of<TextEntry>(keys)[index].value
                                             : &entries_of<GeneralEntry>(keys)[index].value);
  }
  return slots;
}

bool shares_hash(PyObject* dict, Py_ssize_t cursor) {
  const auto* entries = entries_of<GeneralEntry>(keys_of(dict));
  const Py_hash_t hash = entries[cursor - 1].hash;
  return std::ranges::any_of(probed_entries(keys_of(dict), hash), [&](int64_t index) {
    return index != cursor - 1 && entries[index].hash == hash;
  });
}

bool dict_item_at(PyObject* dict, Py_ssize_t index, PyObject** key, PyObject** value) {
  const auto* object = reinterpret_cast<PyDictObject*>(dict);
  if (index < 0 || index >= object->ma_used) return false;
  // With no deleted entry, an index is its own cursor.
  const bool dense = object->ma_values != nullptr || keys_of(dict).entries == object->ma_used;
  Py_ssize_t cursor = dense ? index : 0;
  for (Py_ssize_t skipped = cursor; skipped < index; ++skipped) PyDict_Next(dict, &cursor, key, value);
  return PyDict_Next(dict, &cursor, key, value) != 0;
}

Ref take_error() {
#if PY_VERSION_HEX >= 0x030C0000
  return Ref::steal(PyErr_GetRaisedException());
#else
  PyObject* type = nullptr;
  PyObject* value = nullptr;
  PyObject* traceback = nullptr;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  if (traceback != nullptr) PyException_SetTraceback(value, traceback);
  Py_XDECREF(type);
  Py_XDECREF(traceback);
  return Ref::steal(value);
#endif
}

void restore_error(Ref error) {
  PyObject* value = error.release();
#if PY_VERSION_HEX >= 0x030C0000
  PyErr_SetRaisedException(value);
#else
  PyErr_Restore(Py_NewRef(Py_TYPE(value)), value, PyException_GetTraceback(value));
#endif
}

PyObject* RepeatedLookup::find(PyObject* dict, PyObject* name) const {
  if (PyDict_GET_SIZE(dict) == 0) return nullptr;
  const DictKeys& keys = keys_of(dict);
  if (keys.kind == 0) return PyDict_GetItem(dict, name);
  const auto* entries = entries_of<TextEntry>(keys);
  if (index_ < keys.entries && entries[index_].key == name) return value_at(dict, index_);
  const Py_hash_t hash = hash_of_text(name);
  for (Probing probing(keys, hash); !probing.is_over(); probing.advance()) {
    const int64_t index = probing.index();
    if (index < 0) continue;
    if (entries[index].key == name) return value_at(dict, index_ = index);
    if (hash_of_text(entries[index].key) == hash)
      return PyDict_GetItem(dict, name);  // it may be an equal one
  }
  return nullptr;
}

size_t frame_size(PyCodeObject* code) {
#if PY_VERSION_HEX >= 0x030C0000
  return static_cast<size_t>(code->co_framesize);
#else
  return kFrameHeader + static_cast<size_t>(code->co_nlocalsplus + code->co_stacksize);
#endif
}

uint64_t globals_of_pushed_frame(uint64_t code, size_t size) {
  const PyThreadState* thread = PyThreadState_Get();
  if (thread->datastack_chunk == nullptr || size < kFrameHeader ||
      std::cmp_less(thread->datastack_top - &thread->datastack_chunk->data[0], size)) {
    return 0;
  }
  const void* frame = static_cast<const void*>(thread->datastack_top - size);
  const bool is_that_frame = address_of(frame_word(frame, kFrameCode)) == code &&
                             frame_word(frame, kFrameBuiltins) == PyEval_GetBuiltins();
  return is_that_frame ? address_of(frame_word(frame, kFrameGlobals)) : 0;
}

PyObject* code_of(_PyInterpreterFrame* frame) { return frame_word(frame, kFrameCode); }

PyObject* function_of(_PyInterpreterFrame* frame) { return frame_word(frame, kFrameFunction); }

std::vector<PyObject*> parameters_of(_PyInterpreterFrame* frame) {
  const auto& code = *reinterpret_cast<PyCodeObject*>(code_of(frame));
  const int count = code.co_argcount + code.co_kwonlyargcount + ((code.co_flags & CO_VARARGS) != 0 ? 1 : 0) +
                    ((code.co_flags & CO_VARKEYWORDS) != 0 ? 1 : 0);
  return slots_of(frame, 0, static_cast<size_t>(count));
}

std::vector<PyObject*> slots_of(_PyInterpreterFrame* frame, size_t begin, size_t end) {
  std::vector<PyObject*> slots(end - begin);
  for (size_t i = begin; i < end; ++i) slots[i - begin] = frame_word(frame, kFrameHeader + i);
  return slots;
}

#if PY_VERSION_HEX >= 0x030C0000
constexpr auto kRequestExtra = PyUnstable_Eval_RequestCodeExtraIndex;
constexpr auto kGetExtra = PyUnstable_Code_GetExtra;
constexpr auto kSetExtra = PyUnstable_Code_SetExtra;
#else
constexpr auto kRequestExtra = _PyEval_RequestCodeExtraIndex;
constexpr auto kGetExtra = _PyCode_GetExtra;
constexpr auto kSetExtra = _PyCode_SetExtra;
#endif

Py_ssize_t new_code_extra(freefunc release) {
  const Py_ssize_t slot = kRequestExtra(release);
  if (slot < 0) raise(PyExc_RuntimeError, "code objects have no room for more extra data");
  return slot;
}

void* code_extra(PyObject* code, Py_ssize_t slot) {
  void* value = nullptr;
  if (reinterpret_cast<PyCodeObject*>(code)->co_extra != nullptr) kGetExtra(code, slot, &value);
  return value;
}

void set_code_extra(PyObject* code, Py_ssize_t slot, void* value) {
  if (kSetExtra(code, slot, value) < 0) throw PythonError();
}

bool dispatches_getattr(PyTypeObject* type) {
  return type->tp_getattro == state.getattr_dispatchers[0] ||
         type->tp_getattro == state.getattr_dispatchers[1];
}

bool gets_instance_dict(getter get) {
  return get == state.instance_dict_getter || get == PyObject_GenericGetDict;
}

}  // namespace tripguard::cpython
