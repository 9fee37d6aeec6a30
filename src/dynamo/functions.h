// Python functions whose calls the engine takes.
//
// Such a function stays an ordinary one, since Dynamo may trace it. Only its vectorcall, the C function
// through which CPython calls it, is replaced. CPython 3.11 passes over that in some calls, and then the
// function runs.
#pragma once

#include "base/native_type.h"

namespace tripguard {

// For a function that resumes after a graph break.
void use_direct_lookup(PyObject* function);

// For a function that only passes its arguments on to the one variable in its closure: skips its frame.
void skip_trampoline(PyObject* function);

// In place of the function with which compiled code makes a resume function that has a closure.
struct ResumeFactory {
  static constexpr const char* kName = "tripguard._core.ResumeFactory";
  Ref code;
  Ref globals;
  Ref name;

  // Takes the closure.
  [[nodiscard]] Ref call(Call call) const;
  [[nodiscard]] std::array<PyObject*, 1> references() const { return {globals.get()}; }
};

}  // namespace tripguard
