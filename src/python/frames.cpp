// What the frame evaluator does: it counts eager calls, and watches untraced code.
#include "dynamo/eager_calls.h"
#include "dynamo/evaluator.h"
#include "dynamo/frame_watch.h"
#include "python/bindings.h"

namespace tripguard {
namespace {

void bind_eager_calls(nb::module_& module) {
  using Held = Rc<EagerCount>;
  bind_shared<EagerCount>(module, "EagerCount")
      .def(
          "__init__",
          [](Held* self, nb::handle code, std::optional<long> region, bool skips_callees) {
            if (!PyCode_Check(code.ptr())) raise(PyExc_TypeError, "expected a code object");
            const Held count = make<EagerCount>();
            count->region = region;
            count->skips_callees = skips_callees;
            eager_calls::start(code.ptr(), count);
            new (self) Held(count);
          },
          nb::arg(), nb::arg().none(), nb::arg())
      .def(
          "stop", [](const Held& self, nb::handle code) { eager_calls::stop(code.ptr(), *self); },
          nb::arg().none())
      .def("listen",
           [](const Held& self, const nb::callable& listener, uint64_t period) {
             self->period = period;
             self->listener = to_ref(listener);
           })
      .def_prop_ro("calls", [](const Held& self) { return self->calls; });
  module.def(
      "count_eager_calls", [](nb::handle get_region) { eager_calls::connect(to_ref(get_region)); },
      nb::arg().none());
  module.def("leave_out_eager_call", [](nb::handle code) { eager_calls::leave_out_next(code.ptr()); });
}

void bind_frame_watch(nb::module_& module) {
  nb::class_<FrameWatch>(module, "FrameWatch")
      .def("__init__",
           [](FrameWatch* self, nb::handle classify, nb::handle on_start, nb::handle absent,
              bool is_in_a_node) {
             new (self) FrameWatch(to_ref(classify), to_ref(on_start), to_ref(absent), is_in_a_node);
           })
      .def("stop", &FrameWatch::stop)
      .def_prop_ro("is_complete", &FrameWatch::is_complete);
  module.def("on_instruction", [](nb::handle /*code*/, nb::handle offset) {
    return to_python(FrameWatch::on_instruction(offset.ptr()));
  });
  module.def("watched_slots",
             [](size_t begin, size_t end) { return to_python(FrameWatch::slots(begin, end)); });
  module.def("has_other_owners", &FrameWatch::has_other_owners);
  module.def("is_generic_getattr", [](nb::handle method) {
    return Py_IS_TYPE(method.ptr(), &PyWrapperDescr_Type) &&
           reinterpret_cast<PyWrapperDescrObject*>(method.ptr())->d_wrapped ==
               reinterpret_cast<void*>(PyObject_GenericGetAttr);
  });
}

}  // namespace

void bind_frames(nb::module_& module) {
  module.def("connect_evaluator", [](const nb::callable& set_callback, const nb::callable& get_callback) {
    evaluator::connect(to_ref(set_callback), to_ref(get_callback));
  });
  module.def("watching_callbacks", [](const nb::callable& original) {
    return to_python(Native<WatchingCallbacks>::make(WatchingCallbacks{to_ref(original)}));
  });
  bind_eager_calls(module);
  bind_frame_watch(module);
}

}  // namespace tripguard
