#include "cache/meter.h"

namespace tripguard {

// NOLINTNEXTLINE(performance-unnecessary-value-param): the listener may take the meter from its entry
void Stopwatch::charge(Rc<Meter> meter, Check& check, bool served) const {
  const uint64_t spent = began_ == 0 ? 0 : nanoseconds() - began_ - check.sampling_overhead();
  meter->nanoseconds += spent;
  if (!served) return;
  ++meter->calls;
  if (check.was_fast()) {
    ++meter->fast_calls;
    meter->fast_nanoseconds += spent;
  }
  if (const Ref listener = meter->listener) {
    check.scope().set_torch_function_off(false);
    Ref::checked(PyObject_CallOneArg(listener.get(), check.scope().locals()));
  }
}

}  // namespace tripguard
