#include "plan/tree_call.h"

#include "dynamo/feed.h"
#include "plan/parts.h"

namespace tripguard {
namespace {

// A mode, a profiler or a tracer would see operators and calls that PyTorch makes, and we leave out.
bool is_watched() {
  const Host& dynamo = host();
  return thread_state::function_mode_count() != 0 || thread_state::has_added_keys() ||
         dynamo.is_profiling() || dynamo.is_tracing();
}

}  // namespace

void TreeFunction::Field::set(PyObject* value) const {
  if (get() != value && PyDict_SetItem(fields_, name_, value) < 0) throw PythonError();
}

TreeFunction::TreeFunction(Ref description, Record record)
    : description_(std::move(description)),
      id_(record.required("id")),
      own_mode_(record.required("mode")),
      own_compile_id_(record.object("compile_id")),
      warm_functions_(record.required("warm_functions")),
      eager_edges_(record.required("eager_edges")),
      rerecordings_(record.required("rerecordings")),
      aligned_(record.integers("aligned")),
      graph_(record, TRIPGUARD_NAME("graph")),
      roots_(record, TRIPGUARD_NAME("roots")),
      clones_outputs_(record, TRIPGUARD_NAME("has_live_user_visible_output_cloning")),
      current_node_(record, TRIPGUARD_NAME("_current_node")),
      path_state_(record, TRIPGUARD_NAME("path_state")),
      generation_(record, TRIPGUARD_NAME("current_gen")),
      awaits_backward_(record, TRIPGUARD_NAME("running_forwards_with_pending_backwards")),
      mode_(record, TRIPGUARD_NAME("mode")),
      compile_id_(record, TRIPGUARD_NAME("compile_id")) {}

bool TreeFunction::is_steady(const Trees& trees) const {
  PyObject* path_state = path_state_.get();
  const bool is_shut_down = graph_.get() == Py_None;
  return !is_shut_down && (path_state == trees.executing || path_state == trees.idle) &&
         clones_outputs_.get() != Py_True && id_.find_in(warm_functions_) != nullptr;
}

bool TreeFunction::are_aligned(const Search& search) const {
  return std::ranges::all_of(aligned_, [&](int64_t position) {
    PyObject* input = item_at(search.inputs, position);
    const auto address = search.trees.is_ordinary(input) ? search.trees.address(input) : std::nullopt;
    return address && *address % search.trees.alignment == 0;
  });
}

Answer TreeFunction::find_child(const Recording* parent, Search& search, Ref& found) const {
  // Each of these entries is made by the first call that PyTorch gets after this parent.
  const Key& parent_id = parent == nullptr ? no_parent_ : parent->id();
  if (id_.find_in(parent_id.find_in(eager_edges_)) != Py_False ||
      search.trees.exceeds_limit(id_.find_in(parent_id.find_in(rerecordings_)))) {
    return Answer::unknown;
  }
  const Ref children = Ref::borrow(id_.find_in(parent == nullptr ? roots_.get() : parent->children()));
  if (!children || !PyList_CheckExact(children.get())) return Answer::unknown;
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(children.get()); ++i) {
    found = Ref::borrow(PyList_GET_ITEM(children.get(), i));
    const Recording* child = Recording::of(found.get(), search.trees);
    const Answer fits = child == nullptr ? Answer::unknown : child->fits(search);
    if (fits != Answer::no) return fits;
    if (i == 0 && search.trees.logs_mismatches()) return Answer::unknown;
  }
  return Answer::no;
}

bool TreeFunction::can_start_new_generation(const Trees& trees) const {
  if (integer_of(trees.generation().get()) == integer_of(generation_.get())) return false;
  return trees.marked_step() || awaits_backward_.get() == Py_False;
}

Ref TreeFunction::choose(Search& search) const {
  Ref found;
  if (const Ref node = Ref::borrow(current_node_.get()); node.get() != Py_None) {
    const Recording* current = node ? Recording::of(node.get(), search.trees) : nullptr;
    const Answer continues = current == nullptr ? Answer::unknown : find_child(current, search, found);
    if (continues != Answer::no) return continues == Answer::yes ? found : Ref();
    // The call can only start a new path, and that overwrites the outputs of the current one.
    if (id_.find_in(roots_.get()) == nullptr) return {};
    if (!can_start_new_generation(search.trees) && current->has_only_dead_outputs(search) != Answer::yes) {
      return {};
    }
  }
  return find_child(nullptr, search, found) == Answer::yes ? found : Ref();
}

Ref TreeFunction::run(Trees& trees, PyObject* inputs) const {
  Search search{trees, inputs};
  const Ref node = is_steady(trees) && are_aligned(search) ? choose(search) : Ref();
  if (!node) return {};

  ++state.counters.planned_replays;
  const Recording& recording = *Recording::of(node.get(), trees);
  mode_.set(own_mode_);
  compile_id_.set(own_compile_id_ == nullptr ? Py_None : own_compile_id_);
  recording.release_inputs(trees, inputs);
  current_node_.set(node.get());
  path_state_.set(trees.executing);
  generation_.set(trees.generation().get());
  Ref outputs = recording.replay(trees, node.get(), inputs);
  if (PyObject* mode = mode_.get(); mode == trees.forward || mode == trees.backward) {
    awaits_backward_.set(mode == trees.forward ? Py_True : Py_False);
  }
  return outputs;
}

TreeCall::TreeCall(Ref description, Record record)
    : description_(std::move(description)),
      trees_(Native<Trees>::from(record.required("trees"))),
      stock_(record.required("stock")),
      per_thread_(record.object("per_thread")) {
  if (trees_ == nullptr || !PyFunction_Check(stock_)) raise(PyExc_TypeError, "expected trees and a function");
}

Ref TreeCall::function_for(PyObject* inputs) const {
  // None of this is kept, since a thread's graphs and their memory are freed when the thread ends.
  PyObject* name = TRIPGUARD_NAME("compiled_fn");
  PyObject* found = nullptr;
  if (per_thread_ == nullptr) {
    found = Py_XNewRef(free_variable(stock_, name));
  } else if (cpython::optional_attribute(per_thread_, name, &found) < 0) {
    throw PythonError();
  }
  const Ref chooser = Ref::steal(found);
  if (!chooser || !PyFunction_Check(found) || PyFunction_GET_CODE(found) != trees_->chooser_code) return {};
  // For a graph with no dynamic size, this is a Python function that gives None.
  PyObject* get_sizes = free_variable(found, TRIPGUARD_NAME("get_ints"));
  const Ref sizes = PyFunction_Check(get_sizes) ? Ref::borrow(Py_None)
                                                : Ref::checked(PyObject_CallOneArg(get_sizes, inputs));
  if (!trees_->captures(sizes.get())) return {};
  return Ref::borrow(Key(sizes.get()).find_in(free_variable(found, TRIPGUARD_NAME("fn_cache"))));
}

Ref TreeCall::call(Call call) const {
  const auto arguments = call.positional();
  if (Py_IsInitialized() != 0 && host().active && arguments.size() == 1 && call.names == nullptr &&
      PyList_CheckExact(arguments[0]) && !is_watched() && trees_->is_as_planned()) {
    if (const Ref stock_function = function_for(arguments[0])) {
      const auto* function =
          Native<TreeFunction>::from(described(stock_function.get(), trees_->describe_function));
      if (Ref outputs = function != nullptr ? function->run(*trees_, arguments[0]) : Ref()) return outputs;
    }
  }
  return call.forward(stock_);
}

}  // namespace tripguard
