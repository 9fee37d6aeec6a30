#include "plan/recording.h"

#include "plan/parts.h"

namespace tripguard {
namespace {

Answer answer(bool yes) { return yes ? Answer::yes : Answer::no; }

}  // namespace

PyObject* Key::find_in(PyObject* dict) const {
  if (dict == nullptr || !PyDict_Check(dict)) return nullptr;
  PyObject* found = _PyDict_GetItem_KnownHash(dict, key_, hash_);
  if (found == nullptr && PyErr_Occurred() != nullptr) throw PythonError();
  return found;
}

Recording::PathOutput::PathOutput(Record record)
    : references(record.required("references")),
      cached(record.required("cached")),
      position(record.integer("position")) {}

// PyTorch returns one tensor from every replay, and keeps it in a list. This is `check_refcount`: whether
// nothing else holds that tensor.
Answer Recording::PathOutput::is_only_cached(const Trees& trees) const {
  if (position >= PyList_GET_SIZE(cached)) return Answer::unknown;
  PyObject* tensor = PyList_GET_ITEM(cached, position);
  if (!trees.is_ordinary(tensor)) return Answer::unknown;
  const Py_ssize_t owners = Py_REFCNT(tensor);
  const Ref held = Ref::borrow(tensor);
  if (integer_of(call_method(tensor, TRIPGUARD_NAME("_use_count")).get()) > 1) {
    if (trees.detaches_outputs) return Answer::no;
    // While C++ holds a tensor, the tensor holds its Python object. Earlier releases count that as dead.
    return owners < 2 ? Answer::unknown : answer(owners == 2);
  }
  if (owners != 1) return Answer::no;
  const bool is_to_be_detached =
      trees.detaches_outputs && attribute_of(tensor, TRIPGUARD_NAME("grad_fn")).get() != Py_None;
  return is_to_be_detached ? Answer::unknown : Answer::yes;
}

// This is `StorageWeakRefWrapper.expired`.
Answer Recording::PathOutput::is_dead(Search& search) const {
  const Ref reference = Ref::borrow(item_at(references, position));
  const auto ask_pytorch = [&] {
    if (!search.may_detach) return Answer::unknown;
    return answer(call_method(reference.get(), TRIPGUARD_NAME("expired")).get() == Py_True);
  };
  int64_t own_uses = 0;
  if (attribute_of(reference.get(), TRIPGUARD_NAME("extra_ref_check")).get() != Py_None) {
    const Answer only_cached = is_only_cached(search.trees);
    if (only_cached != Answer::yes) return only_cached == Answer::no ? Answer::no : ask_pytorch();
    own_uses = 2;  // the cached tensor, and the storage's Python object
  }
  const Ref weak = attribute_of(reference.get(), TRIPGUARD_NAME("ref"));
  const Ref storage = attribute_of(weak.get(), TRIPGUARD_NAME("cdata"));
  const int64_t uses =
      integer_of(Ref::checked(PyObject_CallOneArg(search.trees.storage_use_count, storage.get())).get());
  return uses < own_uses ? ask_pytorch() : answer(uses == own_uses);
}

Recording::Recording(Ref description, Record record)
    : description_(std::move(description)),
      id_(record.required("id")),
      children_(record.required("children")),
      cached_outputs_(record.required("cached_outputs")),
      input_count_(record.integer("input_count")),
      has_kernels_(record.flag("has_kernels")),
      copies_plainly_(record.flag("copies_plainly")),
      pooled_(record.records<FixedInput>("pooled")),
      fixed_(record.records<FixedInput>("fixed")),
      dead_before_(record.records<PathOutput>("dead_before")),
      dead_after_(record.records<PathOutput>("dead_after")),
      path_outputs_(record.records<PathOutput>("path_outputs")),
      released_(record.integers("released")),
      copied_(record.integers("copied")),
      not_copied_(record.integers("not_copied")),
      destinations_(record.objects("destinations")),
      constant_outputs_(record.objects("constant_outputs")) {}

const Recording* Recording::of(PyObject* node, const Trees& trees) {
  return Native<Recording>::from(described(node, trees.describe_recording));
}

Answer Recording::are_in_place(const std::vector<FixedInput>& fixed, const Search& search) {
  for (const FixedInput& input : fixed) {
    const auto address = search.trees.address(item_at(search.inputs, input.position));
    if (address != input.address) return address ? Answer::no : Answer::unknown;
  }
  return Answer::yes;
}

Answer Recording::are_dead(const std::vector<PathOutput>& outputs, Search& search) {
  for (const PathOutput& output : outputs) {
    if (const Answer is_dead = output.is_dead(search); is_dead != Answer::yes) {
      search.may_detach = false;
      return is_dead;
    }
  }
  return Answer::yes;
}

Answer Recording::fits(Search& search) const {
  if (PyList_GET_SIZE(search.inputs) != input_count_) return Answer::unknown;
  Answer found = are_in_place(pooled_, search);
  if (found == Answer::yes) found = are_dead(dead_before_, search);
  return found == Answer::yes ? are_in_place(fixed_, search) : found;
}

// The graph may use the memory of inputs that were freed while it was recorded.
void Recording::require_freed_inputs(Trees& trees, PyObject* inputs) const {
  Search search{trees, inputs};
  if (are_dead(dead_after_, search) != Answer::yes)
    Ref::checked(PyObject_CallNoArgs(trees.refuse_live_input));
}

void Recording::release_inputs(Trees& trees, PyObject* inputs) const {
  for (const int64_t position : released_) replace_item(inputs, position, Ref::borrow(Py_None));
  if (!trees.checks_after_copying) require_freed_inputs(trees, inputs);
}

void Recording::copy_inputs(const Trees& trees, PyObject* node, PyObject* inputs) const {
  const auto holds_tensor = [&](int64_t position) { return is_tensor(item_at(inputs, position)); };
  if (!copies_plainly_ || !std::ranges::all_of(copied_, holds_tensor) ||
      std::ranges::any_of(not_copied_, holds_tensor)) {
    const Ref destinations = attribute_of(node, TRIPGUARD_NAME("reconstructed_inputs"));
    Ref::checked(PyObject_CallMethodObjArgs(node, TRIPGUARD_NAME("_copy_inputs_and_remove_from_src"),
                                            destinations.get(), inputs, nullptr));
    return;
  }
  if (copied_.empty()) return;
  const Ref sources = Ref::checked(PyList_New(std::ssize(copied_)));
  for (size_t i = 0; i < copied_.size(); ++i) {
    PyList_SET_ITEM(sources.get(), i, Py_NewRef(item_at(inputs, copied_[i])));
    replace_item(inputs, copied_[i], Ref::borrow(Py_None));
  }
  const Ref destinations = list_of(destinations_);
  const std::array arguments{destinations.get(), sources.get()};
  Ref::checked(PyObject_Vectorcall(trees.copy_all, arguments.data(), arguments.size(), nullptr));
}

Ref Recording::make_outputs(const Trees& trees, PyObject* node) const {
  // The list is empty before the first replay, and after a checkpoint of the allocator.
  if (PyList_GET_SIZE(cached_outputs_) != std::ssize(constant_outputs_)) {
    return call_method(node, TRIPGUARD_NAME("reconstruct_outputs"));
  }
  Ref outputs = Ref::checked(PyList_New(0));
  for (int64_t position = 0; position < std::ssize(constant_outputs_); ++position) {
    Ref output = Ref::borrow(item_at(cached_outputs_, position));
    if (output.get() != Py_None) {
      PyObject* hooks = TRIPGUARD_NAME("_backward_hooks");
      if (attribute_of(output.get(), hooks).get() != Py_None &&
          PyObject_SetAttr(output.get(), hooks, Py_None) < 0) {
        throw PythonError();
      }
    } else if (constant_outputs_[position] != Py_Ellipsis) {
      output = Ref::borrow(constant_outputs_[position]);
    } else {
      output = Ref::checked(PyObject_CallFunctionObjArgs(trees.rebuild_output, node, outputs.get(), nullptr));
    }
    if (PyList_Append(outputs.get(), output.get()) < 0) throw PythonError();
  }
  return outputs;
}

Ref Recording::replay(Trees& trees, PyObject* node, PyObject* inputs) const {
  copy_inputs(trees, node, inputs);
  if (trees.checks_after_copying) require_freed_inputs(trees, inputs);
  // The graph's own method runs the hooks that tools have put on it.
  if (has_kernels_) call_method(attribute_of(node, TRIPGUARD_NAME("graph")).get(), TRIPGUARD_NAME("replay"));
  Ref outputs = make_outputs(trees, node);
  if (PyList_SetSlice(inputs, 0, PY_SSIZE_T_MAX, nullptr) < 0) throw PythonError();
  return outputs;
}

}  // namespace tripguard
