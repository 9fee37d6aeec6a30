// What the engine is told about the process, and what it counts.
#include <algorithm>

#include "base/constants.h"
#include "base/no_python.h"
#include "guard/tree.h"
#include "python/bindings.h"
#include "source/routine.h"
#include "tensor/tensor.h"
#include "tensor/thread_state.h"
#include "watch/dict_watch.h"

namespace tripguard {
namespace {

template <typename Names, typename Counts>
nb::dict named(const Names& names, const Counts& counts) {
  nb::dict result;
  for (size_t i = 0; i < names.size(); ++i) result[names[i]] = counts[i];
  return result;
}

nb::dict read_counters() {
  nb::dict result;
  result["checks"] = state.counters.checks;
  result["fast_checks"] = state.counters.fast_checks;
  result["armings"] = state.counters.armings;
  result["scans"] = state.counters.scans;
  result["entries_tried"] = state.counters.entries_tried;
  result["direct_calls"] = state.counters.direct_calls;
  result["fed_graphs"] = state.counters.fed_graphs;
  result["direct_resumes"] = state.counters.direct_resumes;
  result["planned_graphs"] = state.counters.planned_graphs;
  result["planned_backwards"] = state.counters.planned_backwards;
  result["planned_replays"] = state.counters.planned_replays;
  result["invalidations"] = named(kCauseNames, state.counters.invalidations);
  result["asides"] = named(kAsideNames, state.counters.asides);
  result["alive"] = named(kCountedNames, state.counters.alive);
  result["watched_dicts"] = DictWatch::watched_dicts();
  return result;
}

void set_layout(const std::optional<nb::dict>& offsets) {
  if (!offsets) {
    state.tensors.layout.reset();
    return;
  }
  const auto at = [&](const char* name) { return nb::cast<size_t>((*offsets)[name]); };
  state.tensors.layout = {at("impl"),          at("storage"),        at("autograd"), at("python_object"),
                          at("rank"),          at("storage_offset"), at("traits"),   at("keys"),
                          at("custom_traits"), at("grad"),           at("grad_fn"),  at("autograd_flags"),
                          at("data"),          at("undefined")};
}

// The tensor as it reads in place, for the proof of a layout.
nb::object inspect(nb::handle object) {
  const TensorView tensor(object.ptr());
  if (!tensor) return nb::none();
  nb::dict seen;
  seen["dtype"] = tensor.dtype();
  seen["keys"] = tensor.keys();
  if (!tensor.is_plain()) return seen;
  seen["sizes"] = std::vector(tensor.sizes(), tensor.sizes() + tensor.rank());
  seen["strides"] = std::vector(tensor.strides(), tensor.strides() + tensor.rank());
  seen["storage_offset"] = *tensor.storage_offset();
  seen["device_index"] = tensor.device_index();
  seen["requires_grad"] = tensor.requires_grad();
  seen["storage"] = address_of(tensor.storage());
  seen["grad"] = address_of(tensor.grad());
  return seen;
}

}  // namespace

void bind_runtime(nb::module_& module) {
  module.def("counters", &read_counters);
  module.attr("checks_invariants") = kChecksInvariants;
  module.attr("light_weight") = Tree::kLight;
  module.def("can_watch_dicts", &DictWatch::available);
  module.def("set_verify", [](bool on) { state.switches.verify = on; });
  module.def("set_stress", [](bool on) { state.switches.stress = on; });
  module.def("set_portable", [](bool on) { state.switches.portable = on; });
  module.def("set_blind", [](const std::vector<std::string>& causes) {
    state.switches.blind = 0;
    for (unsigned i = 0; i < kCauseNames.size(); ++i) {
      if (std::ranges::count(causes, kCauseNames.at(i)) != 0) state.switches.blind |= 1U << i;
    }
  });

  module.def("set_translator", [](const nb::callable& translator) { set_translator(translator.ptr()); });
  module.def("register_constant_type",
             [](const nb::type_object& type) { register_constant_type(as_type(type.ptr())); });
  module.def("is_constant", [](nb::handle value) { return is_constant(value.ptr()); }, nb::arg().none());

  module.def("set_tensor_class", [](const nb::type_object& base, const nb::callable& read) {
    state.tensors.base = as_type(to_ref(base).release());
    state.tensors.read = to_ref(read).release();
  });
  module.def("set_tensor_layout", &set_layout, nb::arg().none());
  module.def("inspect_tensor", &inspect);
  module.def("connect_thread_state", [](const std::string& library, uint64_t included, uint64_t excluded,
                                        uint64_t backends, uint64_t python, uint64_t fake) {
    const char* missing =
        thread_state::connect(library.c_str(), {included, excluded, backends, python, fake});
    return missing == nullptr ? std::nullopt : std::optional<std::string>(missing);
  });
  module.def(
      "effective_keys",
      [](uint64_t keys, bool of_tensor) {
        const thread_state::KeyFilter filter = thread_state::key_filter();
        return of_tensor ? filter.apply(keys) : filter.apply_to_set(keys);
      },
      nb::arg(), nb::arg() = true);
  module.def("has_saved_tensor_hooks", &thread_state::has_saved_tensor_hooks);
  module.def("set_modes_visible", &thread_state::set_modes_visible);
}

}  // namespace tripguard
