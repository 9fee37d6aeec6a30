#include "plan/inductor_call.h"

#include "base/cpython.h"

namespace tripguard {

InductorCall::InductorCall(Ref description, Record record)
    : description_(std::move(description)),
      graph_(record.required("graph")),
      stock_call_(record.required("stock_call")),
      generated_(record.required("generated")),
      run_(record.required("run")),
      is_recording_(Ref::borrow(record.required("debug_settings")),
                    Ref::borrow(TRIPGUARD_NAME("RECORD_GRAPH_EXECUTION"))),
      metrics_(Ref::borrow(record.required("thread_metrics")),
               Ref::borrow(TRIPGUARD_NAME("runtime_metrics_context"))) {}

// Tools replace the method, or the generated function, to watch what runs.
bool InductorCall::is_as_planned() const {
  return _PyType_Lookup(Py_TYPE(graph_), TRIPGUARD_NAME("__call__")) == stock_call_ &&
         !is_recording_.is_set() &&
         Ref::checked(PyObject_GetAttr(graph_, TRIPGUARD_NAME("current_callable"))).get() == generated_;
}

// A call that has tuned a kernel or recorded a CUDA graph leaves times to be logged. False if that raised.
bool InductorCall::finish_metrics() const {
  const Ref context = Ref::borrow(metrics_.value());
  if (!context) return true;
  const Ref pending = Ref::checked(PyObject_GetAttr(context.get(), TRIPGUARD_NAME("_metrics")));
  return (PyDict_Check(pending.get()) && PyDict_GET_SIZE(pending.get()) == 0) ||
         Ref::steal(PyObject_CallMethodNoArgs(context.get(), TRIPGUARD_NAME("finish")));
}

Ref InductorCall::call(Call call) const {
  if (!is_as_planned()) {
    count(StepAside::wrappers);
    return call.forward(graph_);
  }
  Ref result = call.forward(run_);
  Ref error = result ? Ref() : cpython::take_error();
  if (!finish_metrics()) return {};
  if (error) cpython::restore_error(std::move(error));
  return result;
}

}  // namespace tripguard
