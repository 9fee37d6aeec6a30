#include "base/cpython.h"
#include "python/bindings.h"

// NOLINTNEXTLINE(performance-unnecessary-value-param): the macro decides
NB_MODULE(_core, module) {
  using namespace tripguard;  // NOLINT(google-build-using-namespace)
  // Compiled code, and so its entries, often lives until the process ends.
  nb::set_leak_warnings(false);
  nb::register_exception_translator([](const std::exception_ptr& error, void* /*payload*/) {
    try {
      std::rethrow_exception(error);
    } catch (const PythonError&) {
      return;  // the error is set already
    }
  });
  try {
    cpython::initialise();
  } catch (const PythonError&) {
    throw nb::python_error();
  }
  bind_trees(module);
  bind_cache(module);
  bind_dynamo(module);
  bind_frames(module);
  bind_plans(module);
  bind_runtime(module);
  bind_reports(module);
  bind_captures(module);
}
