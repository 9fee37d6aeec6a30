// Meters, timers and the journal, which reports read.
#include "base/timer.h"
#include "cache/entry.h"
#include "python/bindings.h"
#include "watch/journal.h"

namespace tripguard {
namespace {

void bind_meter(nb::module_& module) {
  using Held = Rc<Meter>;
  bind_shared<Meter>(module, "Meter")
      .def("__init__",
           [](Held* self, const Rc<Entry>& entry) {
             if (!entry->meter) entry->meter = make<Meter>();
             new (self) Held(entry->meter);
           })
      .def(
          "set_listener", [](const Held& self, nb::handle listener) { self->listener = to_ref(listener); },
          nb::arg().none())
      .def("clear", [](const Held& self) { self->clear(); })
      .def_prop_ro("calls", [](const Held& self) { return self->calls; })
      .def_prop_ro("fast_calls", [](const Held& self) { return self->fast_calls; })
      .def_prop_ro("nanoseconds", [](const Held& self) { return self->nanoseconds; })
      .def_prop_ro("fast_nanoseconds", [](const Held& self) { return self->fast_nanoseconds; })
      .def_prop_ro("samples", [](const Held& self) { return self->sampler.samples; })
      .def("spent",
           [](const Held& self) {
             nb::list rows;
             for (const auto& [task, timings] : self->sampler.spent) {
               rows.append(nb::make_tuple(kWorkNames.at(static_cast<size_t>(task.work)), task.position,
                                          task.index, timings.total()));
             }
             return rows;
           })
      .def("invalidations", [](const Held& self) {
        nb::list rows;
        for (const auto& [key, times] : self->sampler.invalidations) {
          rows.append(nb::make_tuple(key.first, kCauseNames.at(static_cast<size_t>(key.second)), times));
        }
        return rows;
      });
  module.def("set_profile", [](bool on) { state.switches.profile = on; });
}

void bind_timer(nb::module_& module) {
  using Held = Rc<Timer>;
  bind_shared<Timer>(module, "Timer")
      .def("__init__", [](Held* self) { new (self) Held(make<Timer>()); })
      .def_prop_ro("laps", [](const Held& self) { return self->laps; })
      .def_prop_ro("is_running", [](const Held& self) { return self->running != 0; })
      .def_prop_ro("seconds",
                   [](const Held& self) { return std::chrono::duration<double>(self->elapsed).count(); });
  nb::class_<Lap>(module, "Lap").def(nb::init<const Held&>());
}

nb::object last_write(const nb::dict& dict, const nb::args& key) {
  const Journal::Write write = journal().last_write(
      dict.ptr(), PyTuple_GET_SIZE(key.ptr()) == 0 ? nullptr : PyTuple_GET_ITEM(key.ptr(), 0));
  if (write.file == nullptr) return nb::none();
  return nb::make_tuple(write.serial, nb::borrow(write.file), write.line, nb::borrow(write.function));
}

void bind_journal(nb::module_& module) {
  module.def("set_journal_rules", [](const std::vector<std::pair<nb::str, bool>>& rules) {
    journal().rules.clear();
    for (const auto& [prefix, skip] : rules) journal().rules.push_back({to_ref(prefix), skip});
  });
  module.def("follow_writes", [](const nb::dict& dict) { journal().follow(dict.ptr()); });
  module.def("forget_writes", [] { journal().clear(); });
  module.def("write_serial", [] { return journal().serial(); });
  module.def("last_write", &last_write);
}

}  // namespace

void bind_reports(nb::module_& module) {
  bind_meter(module);
  bind_timer(module);
  bind_journal(module);
}

}  // namespace tripguard
