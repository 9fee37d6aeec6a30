// The call path, and the engine's places inside Dynamo.
#include "dynamo/feed.h"
#include "dynamo/gate.h"
#include "dynamo/host.h"
#include "dynamo/module_call.h"
#include "dynamo/wrapper.h"
#include "python/bindings.h"

namespace tripguard {
namespace {

void set_feed(const Rc<Entry>& held, nb::handle feed, const nb::callable& convert,
              std::vector<uint32_t> converted) {
  FrameEntry& entry = FrameEntry::from(*held);
  const Feed* native = Native<Feed>::from(feed.ptr());
  const size_t outputs = entry.tree() ? entry.tree()->outputs.size() : 0;
  if (native == nullptr || std::ranges::any_of(converted, [&](uint32_t it) { return it >= outputs; })) {
    raise(PyExc_ValueError, "expected a feed, and indices of outputs");
  }
  entry.conversion = {to_ref(convert), std::move(converted)};
  entry.feed = native->id();
}

void bind_frames(nb::module_& module) {
  module.def("frame_entry", [](const Rc<const Tree>& tree) { return Rc<Entry>(make<FrameEntry>(tree)); });
  module.def("frame_cache", [] { return Rc<Cache>(make<FrameCache>()); });
  module.def("set_code", [](const Rc<Entry>& entry, nb::handle code) {
    if (!PyCode_Check(code.ptr())) raise(PyExc_TypeError, "expected a code object");
    FrameEntry::from(*entry).code = to_ref(code);
  });
  module.def("set_feed", &set_feed);
  module.def("gate", [](const Rc<Entry>& entry) {
    return to_python(Native<Gate>::make(Rc(&FrameEntry::from(*entry))));
  });
}

void connect_host(const nb::kwargs& parts) {
  Host& dynamo = host();
  const auto take = [&](Ref& field, const char* name) { field = to_ref(nb::object(parts[name])); };
  const auto take_flags = [&](std::vector<Flag>& flags, const char* name) {
    flags.clear();
    for (const nb::handle flag : parts[name])
      flags.push_back({to_ref(nb::object(flag[0])), to_ref(nb::object(flag[1]))});
  };
  dynamo.restores_keys = nb::cast<bool>(parts["restores_keys"]);
  take(dynamo.set_eval_frame, "set_eval_frame");
  take(dynamo.set_skip_guards, "set_skip_guards");
  take(dynamo.set_region, "set_region");
  take(dynamo.set_frame_count, "set_frame_count");
  take(dynamo.set_nested_error, "set_nested_error");
  take(dynamo.nested_skip, "nested_skip");
  take(dynamo.wants_nested_error, "wants_nested_error");
  take(dynamo.is_jit_tracing, "is_jit_tracing");
  take(dynamo.debugger, "debugger");
  take(dynamo.modes_visible, "modes_visible");
  take(dynamo.layer_depth, "layer_depth");
  take(dynamo.pop_layers, "pop_layers");
  take(dynamo.resolve, "resolve");
  take(dynamo.on_error, "on_error");
  take(dynamo.namespace_of_wrappers, "namespace_of_wrappers");
  take(dynamo.disable_code, "disable_code");
  take(dynamo.wrapper_code, "wrapper_code");
  take(dynamo.module_class, "module_class");
  take(dynamo.module_call, "module_call");
  take(dynamo.module_call_impl, "module_call_impl");
  take_flags(dynamo.tracing, "tracing");
  take_flags(dynamo.profiling, "profiling");
  take_flags(dynamo.global_hooks, "global_hooks");
  ++dynamo.connection;
}

void bind_host(nb::module_& module) {
  module.def("connect_host", &connect_host);
  module.def("set_active", [](bool active) { host().active = active; });
  module.def("set_lookup_is_plain", [](bool plain) { host().lookup_is_plain = plain; });
  module.def("new_epoch", [] { ++host().epoch; });
  module.def("is_checking", [] { return this_thread().checks_running != 0; });
  module.def("is_serving_miss", [] { return this_thread().misses_served != 0; });
  module.def("checks_running", [] { return host().checks_running; });
  module.def("defer_while_checking", [](const nb::callable& action) {
    if (host().checks_running != 0) host().deferred = to_ref(action);
    return host().checks_running != 0;
  });
  module.def("is_verifying", [] { return state.switches.verify; });
  module.def("call_stock_check", [](const nb::callable& check, const nb::dict& locals) {
    return to_python(Ref::checked(call_stock_check(check.ptr(), locals.ptr())));
  });
  module.def("after_fork", [] { host().checks_running = this_thread().checks_running; });
}

}  // namespace

void bind_dynamo(nb::module_& module) {
  bind_frames(module);
  bind_host(module);

  host().unwrap_cache = [](PyObject* cache) {
    return cache == Py_None ? nullptr
                            : dynamic_cast<FrameCache*>(nb::cast<const Rc<Cache>&>(nb::handle(cache)).get());
  };
  module.def("feed", [](std::vector<uint32_t> fetched, const nb::dict& globals) {
    return to_python(Native<Feed>::make(std::move(fetched), address_of(globals.ptr())));
  });
  module.def("miss_hook", [](const nb::callable& before, const nb::callable& original) {
    return to_python(Native<MissHook>::make(to_ref(before), to_ref(original)));
  });
  module.def("assignment_hook", [](const nb::callable& function) {
    return to_python(Native<AssignmentHook>::make(to_ref(function)));
  });
  module.def(
      "wrapper",
      [](const nb::callable& stock, const nb::callable& function, const std::optional<nb::callable>& callback,
         const nb::list& hooks, const nb::int_& region, bool fullgraph) {
        return to_python(Native<Wrapper>::make(Wrapper::Settings{to_ref(stock), to_ref(function),
                                                                 callback ? to_ref(*callback) : Ref(),
                                                                 to_ref(hooks), to_ref(region), fullgraph}));
      },
      nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg());
  module.def("wrapper_module_call", [](const nb::type_object& wrapper_class, const nb::callable& original) {
    return to_python(Native<WrapperModuleCall>::make(to_ref(wrapper_class), to_ref(original)));
  });
}

}  // namespace tripguard
