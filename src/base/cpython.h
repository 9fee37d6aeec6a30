// All that differs between CPython versions, and every private layout that the engine reads.
#pragma once

#include <cstdint>
#include <vector>

#include "base/ref.h"

namespace tripguard::cpython {

inline constexpr bool kHasDictWatchers = PY_VERSION_HEX >= 0x030C0000;

// Proves the layouts below on probe objects, and learns the slots. Throws if one is wrong.
void initialise();

inline bool is_heap_type(PyTypeObject* type) { return (type->tp_flags & Py_TPFLAGS_HEAPTYPE) != 0; }

// Borrowed.
inline PyObject* type_dict(PyTypeObject* type) {
#if PY_VERSION_HEX >= 0x030C0000
  return Ref::steal(PyType_GetDict(type)).get();
#else
  return type->tp_dict;
#endif
}

// Gives `type` a version tag that changes with its attributes and its bases', if it can have one.
bool assign_version_tag(PyTypeObject* type);

// The word that changes with each write to a dict, on versions that have no watchers.
inline const void* dict_version([[maybe_unused]] PyObject* dict) {
#if PY_VERSION_HEX >= 0x030C0000
  return nullptr;
#else
  return &reinterpret_cast<PyDictObject*>(dict)->ma_version_tag;
#endif
}

// On 3.11 a specialised attribute store frees the old value before it changes the tag, so the tag
// of this object's dict cannot vouch for the lifetime of its values.
inline bool version_lags(PyObject* owner) {
  return !kHasDictWatchers && Py_TYPE(owner)->tp_setattro == PyObject_GenericSetAttr &&
         PyType_HasFeature(Py_TYPE(owner), Py_TPFLAGS_MANAGED_DICT) != 0;
}

// 3.12 reports a new key as a modified one if the dict shares its keys with others that have had it.
inline bool hides_additions(PyObject* dict) {
  return PY_VERSION_HEX >> 16 == 0x030C && reinterpret_cast<PyDictObject*>(dict)->ma_values != nullptr;
}

// The places of the values that a lookup of this hash could meet. They stay put until a key is added.
// Empty for a dict that shares its keys with others.
std::vector<PyObject* const*> value_slots(PyObject* dict, Py_hash_t hash);

// Whether another key has the hash of the one that PyDict_Next gave as it moved to `cursor`.
// The dict must have a key that is not a str.
bool shares_hash(PyObject* dict, Py_ssize_t cursor);

// True if each key is an exact str, so that no lookup can call user code.
bool has_only_text_keys(PyObject* dict);

// Looks up one interned string, again and again. It remembers where in the dict that was, and tries there
// first.
class RepeatedLookup {
 public:
  // Borrowed, or null.
  PyObject* find(PyObject* dict, PyObject* name) const;

 private:
  mutable int64_t index_ = 0;
};

// The item at `index` in insertion order, borrowed.
bool dict_item_at(PyObject* dict, Py_ssize_t index, PyObject** key, PyObject** value);

struct OrderedDictNode {
  PyObject* key;
  Py_hash_t hash;
  OrderedDictNode* next;
};

struct OrderedDict {
  PyDictObject dict;
  OrderedDictNode* first;
  OrderedDictNode* last;
  void* fast_nodes;
  Py_ssize_t fast_nodes_size;
  void* resize_sentinel;
  size_t state;
};

struct TupleIterator {
  PyObject head;
  Py_ssize_t index;
  PyObject* tuple;
};

// Null, with no error set, if the attribute is absent.
inline int optional_attribute(PyObject* object, PyObject* name, PyObject** result) {
#if PY_VERSION_HEX >= 0x030D0000
  return PyObject_GetOptionalAttr(object, name, result);
#else
  return _PyObject_LookupAttr(object, name, result);
#endif
}

// Borrowed: None once the referent has begun to die.
inline PyObject* referent(PyObject* weakref) {
  PyObject* object = reinterpret_cast<PyWeakReference*>(weakref)->wr_object;
  return Py_REFCNT(object) > 0 ? object : Py_None;
}

inline void set_vectorcall(PyObject* function, vectorcallfunc call) {
#if PY_VERSION_HEX >= 0x030C0000
  PyFunction_SetVectorcall(reinterpret_cast<PyFunctionObject*>(function), call);
#else
  reinterpret_cast<PyFunctionObject*>(function)->vectorcall = call;
#endif
}

// How many words a frame of this code takes on the interpreter's stack.
size_t frame_size(PyCodeObject* code);
// The address of the globals of a frame that has been pushed, and not yet begun: the one that a frame
// evaluator such as Dynamo's has just been given. 0 unless the topmost frame is one of this code.
uint64_t globals_of_pushed_frame(uint64_t code, size_t size);

// Of a frame that an evaluator has been given. All are borrowed, and the parameters only if it has not begun.
PyObject* code_of(_PyInterpreterFrame* frame);
PyObject* function_of(_PyInterpreterFrame* frame);
std::vector<PyObject*> parameters_of(_PyInterpreterFrame* frame);
// Its variables, and after them its value stack. The caller must know how deep that is. Null for an empty
// slot.
std::vector<PyObject*> slots_of(_PyInterpreterFrame* frame, size_t begin, size_t end);

inline _PyInterpreterFrame* current_frame(const PyThreadState* thread) {
#if PY_VERSION_HEX >= 0x030D0000
  return thread->current_frame;
#else
  return thread->cframe->current_frame;
#endif
}

inline constexpr bool kHasMonitoring = PY_VERSION_HEX >= 0x030C0000;

// For 3.11. Unlike PyEval_SetTrace, this leaves the tracer's argument alone, and so what `sys.gettrace`
// gives.
inline void set_tracer([[maybe_unused]] PyThreadState* thread, [[maybe_unused]] Py_tracefunc tracer) {
#if PY_VERSION_HEX < 0x030C0000
  thread->c_tracefunc = tracer;
  PyThreadState_EnterTracing(thread);
  PyThreadState_LeaveTracing(thread);  // this works out anew whether the interpreter traces
#endif
}

// Tells the Python stacks apart: each thread has one, and so has each greenlet.
inline const void* current_stack() {
  const PyThreadState* thread = PyThreadState_Get();
  const _PyStackChunk* chunk = thread->datastack_chunk;
  if (chunk == nullptr) return thread;  // no frame has been pushed yet
  while (chunk->previous != nullptr) chunk = chunk->previous;
  return chunk;
}

// A pointer that each code object has room for. `release` is called on it as the code dies.
Py_ssize_t new_code_extra(freefunc release);
void* code_extra(PyObject* code, Py_ssize_t slot);
void set_code_extra(PyObject* code, Py_ssize_t slot, void* value);

inline bool has_weak_references(PyObject* object) {
  const Py_ssize_t offset = Py_TYPE(object)->tp_weaklistoffset;
  return offset != 0 && *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(object) + offset) != nullptr;
}

// Takes the raised exception out of the error indicator, and puts it back.
Ref take_error();
void restore_error(Ref error);

// True for a class whose tp_getattro calls `__getattribute__` and `__getattr__` by name.
bool dispatches_getattr(PyTypeObject* type);

// True for the getter of an instance's `__dict__`.
bool gets_instance_dict(getter get);

// Keeps the collector, and so finalisers, from running.
class CollectorPause {
 public:
  CollectorPause() = default;
  CollectorPause(const CollectorPause&) = delete;
  CollectorPause& operator=(const CollectorPause&) = delete;
  ~CollectorPause() {
    if (was_enabled_) PyGC_Enable();
  }

 private:
  bool was_enabled_ = PyGC_Disable() != 0;
};

}  // namespace tripguard::cpython
