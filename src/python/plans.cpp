// The plans that run a compiled graph in place of PyTorch's wrappers.
#include "plan/autograd_plan.h"
#include "plan/graph_plan.h"
#include "plan/inductor_call.h"
#include "plan/regrouping.h"
#include "plan/tree_call.h"
#include "python/bindings.h"

namespace tripguard {
namespace {

template <typename T>
nb::object from_description(const nb::tuple& description) {
  return to_python(Native<T>::make(to_ref(description)));
}

}  // namespace

void bind_plans(nb::module_& module) {
  module.def("graph_plan", &from_description<GraphPlan>);
  module.def("inductor_call", &from_description<InductorCall>);
  module.def("forward_plan", &from_description<Forward>);
  module.def("backward_plan", &from_description<Backward>);
  module.def("regrouping", &from_description<Regrouping>);
  module.def("trees", &from_description<Trees>);
  module.def("tree_call", &from_description<TreeCall>);
  module.def("tree_function", &from_description<TreeFunction>);
  module.def("tree_recording", &from_description<Recording>);
  module.def("apply_plan", [](const nb::callable& apply, const nb::callable& forward) {
    return to_python(Native<Apply>::make(Apply{to_ref(apply), to_ref(forward)}));
  });
  module.def("unplanned", [](const nb::callable& stock) {
    return to_python(Native<Unplanned>::make(Unplanned{to_ref(stock)}));
  });
}

}  // namespace tripguard
