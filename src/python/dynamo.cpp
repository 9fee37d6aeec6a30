// The call path, and the engine's places inside Dynamo.
#include "dynamo/feed.h"
#include "dynamo/functions.h"
#include "dynamo/gate.h"
#include "dynamo/host.h"
#include "dynamo/module_call.h"
#include "dynamo/replay.h"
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
  entry.feed = to_ref(feed);
}

void bind_entries(nb::module_& module) {
  module.def("frame_entry", [](const Rc<const Tree>& tree) { return Rc<Entry>(make<FrameEntry>(tree)); });
  module.def("frame_cache", [] { return Rc<Cache>(make<FrameCache>()); });
  module.def("set_code", [](const Rc<Entry>& entry, nb::handle code, bool ends_the_call) {
    if (!PyCode_Check(code.ptr())) raise(PyExc_TypeError, "expected a code object");
    FrameEntry::from(*entry).code = to_ref(code);
    FrameEntry::from(*entry).ends_the_call = ends_the_call;
  });
  module.def("set_feed", &set_feed);
  // For the entry that the miss in progress is about to run.
  module.def("gate", [](const Rc<Entry>& held, const nb::callable& suits_stock) {
    FrameEntry& entry = FrameEntry::from(*held);
    entry.suits_stock = to_ref(suits_stock);
    if (const auto missed = InProgress<MissedFrame>::innermost()) {
      entry.frame_code = address_of(missed->code);
      CheckpointPass::note_run(entry.frame_code, &entry);
    }
    return to_python(Native<Gate>::make(Rc(&entry)));
  });
}

void bind_replays(nb::module_& module) {
  using Log = Rc<EntryLog>;
  bind_shared<EntryLog>(module, "EntryLog").def("__init__", [](Log* self) {
    new (self) Log(make<EntryLog>());
  });
  nb::class_<CheckpointPass>(module, "CheckpointPass").def(nb::init<const Log&, bool>());
  module.def("note_eager_run",
             [](nb::handle code) { CheckpointPass::note_run(address_of(code.ptr()), nullptr); });
  module.def("is_replaying_eager_run", [](nb::handle code) {
    const auto expected = CheckpointPass::expected(address_of(code.ptr()));
    return expected && !*expected;
  });
}

void connect_host(const nb::kwargs& parts) {
  Host& dynamo = host();
  const auto take = [&](Ref& field, const char* name) { field = to_ref(nb::object(parts[name])); };
  const auto take_flags = [&](std::vector<Flag>& flags, const char* name) {
    flags.clear();
    for (const nb::handle flag : parts[name])
      flags.emplace_back(to_ref(nb::object(flag[0])), to_ref(nb::object(flag[1])));
  };
  dynamo.restores_keys = nb::cast<bool>(parts["restores_keys"]);
  take(dynamo.set_eval_frame, "set_eval_frame");
  take(dynamo.set_skip_guards, "set_skip_guards");
  take(dynamo.set_region, "set_region");
  take(dynamo.set_frame_count, "set_frame_count");
  take(dynamo.set_nested_error, "set_nested_error");
  take(dynamo.nested_skip, "nested_skip");
  take(dynamo.wants_nested_error, "wants_nested_error");
  take(dynamo.generation_tracker, "generation_tracker");
  take(dynamo.modes_visible, "modes_visible");
  take(dynamo.layer_depth, "layer_depth");
  take(dynamo.pop_layers, "pop_layers");
  take(dynamo.resolve, "resolve");
  take(dynamo.on_error, "on_error");
  take(dynamo.namespace_of_wrappers, "namespace_of_wrappers");
  dynamo.stance = {dynamo.namespace_of_wrappers, Ref::borrow(TRIPGUARD_NAME("_stance"))};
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
  module.def("set_has_debugger", [](bool has_debugger) { host().has_debugger = has_debugger; });
  module.def(
      "set_planner", [](nb::handle make_plan) { host().make_plan = to_ref(make_plan); }, nb::arg().none());
  module.def("new_epoch", [] { ++host().epoch; });
  module.def("is_checking", [] { return this_thread().checks_running != 0; });
  module.def("eager_while_checking", [](const nb::callable& original) {
    return to_python(Native<EagerWhileChecking>::make(EagerWhileChecking{to_ref(original)}));
  });
  module.def("is_serving_miss", [] {
    return InProgress<MissedFrame>::innermost([](MissedFrame it) { return it.is_with_dynamo; }).has_value();
  });
  module.def("checks_running", [] { return host().checks_running; });
  module.def("defer_while_checking", [](const nb::callable& action) {
    if (host().checks_running != 0) host().deferred = to_ref(action);
    return host().checks_running != 0;
  });
  module.def("call_as_check", [](const nb::callable& function) {
    const Checking checking;
    return function();
  });
  module.def("is_verifying", [] { return state.switches.verify; });
  module.def("call_stock_check", [](const nb::callable& check, const nb::dict& locals) {
    return to_python(Ref::checked(call_stock_check(check.ptr(), locals.ptr())));
  });
  module.def("after_fork", [] { host().checks_running = this_thread().checks_running; });
}

}  // namespace

void bind_dynamo(nb::module_& module) {
  bind_entries(module);
  bind_host(module);
  bind_replays(module);

  host().unwrap_cache = [](PyObject* cache) {
    return cache == Py_None ? nullptr
                            : dynamic_cast<FrameCache*>(nb::cast<const Rc<Cache>&>(nb::handle(cache)).get());
  };
  module.def("feed", [](std::vector<uint32_t> fetched, const nb::dict& globals, const nb::dict& notes) {
    return to_python(Native<Feed>::make(std::move(fetched), address_of(globals.ptr()), to_ref(notes)));
  });
  module.def("frame_size", [](nb::handle code) {
    if (!PyCode_Check(code.ptr())) raise(PyExc_TypeError, "expected a code object");
    return cpython::frame_size(reinterpret_cast<PyCodeObject*>(code.ptr()));
  });
  module.def("skip_trampoline", [](nb::handle function) { skip_trampoline(function.ptr()); });
  module.def("use_direct_lookup", [](nb::handle function) { use_direct_lookup(function.ptr()); });
  module.def("resume_factory", [](nb::handle code, const nb::dict& globals, const nb::str& name) {
    if (!PyCode_Check(code.ptr())) raise(PyExc_TypeError, "expected a code object");
    return to_python(Native<ResumeFactory>::make(ResumeFactory{to_ref(code), to_ref(globals), to_ref(name)}));
  });
  module.def("miss_hook", [](const nb::callable& is_passed_over, const nb::callable& before,
                             const nb::callable& original) {
    return to_python(Native<MissHook>::make(to_ref(is_passed_over), to_ref(before), to_ref(original)));
  });
  module.def("assignment_hook", [](const nb::callable& function) {
    return to_python(Native<AssignmentHook>::make(to_ref(function)));
  });
  module.def(
      "wrapper",
      [](nb::handle stock, nb::handle function, nb::handle callback, const nb::list& hooks,
         nb::handle count_hook, nb::handle region, bool fullgraph) {
        return to_python(Native<Wrapper>::make(
            Wrapper::Settings{to_ref(stock), to_ref(function), to_ref(callback), to_ref(hooks),
                              to_ref(count_hook), to_ref(region), fullgraph}));
      },
      nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg());
  module.def("wrapper_module_call", [](const nb::type_object& wrapper_class, const nb::callable& original) {
    return to_python(Native<WrapperModuleCall>::make(to_ref(wrapper_class), to_ref(original)));
  });
}

}  // namespace tripguard
