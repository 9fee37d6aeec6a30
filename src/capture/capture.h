// Notes which storages and modules are used while a CUDA graph is captured. It keeps none of them alive.
#pragma once

#include <deque>
#include <optional>
#include <string>
#include <thread>
#include <unordered_map>
#include <vector>

#include "capture/operators.h"
#include "capture/storages.h"
#include "dynamo/evaluator.h"
#include "guard/tree.h"

namespace tripguard {

// It covers the thread that made it, and any other while its current stream is part of the same capture.
class Capture : NonMovable {
 public:
  // What was done with a module, as bits. `_graphs/modules.py` has the same numbers.
  enum Use : uint8_t { kRead = 1, kRan = 2, kIterated = 4 };

  struct Rules {
    PyTypeObject* module_class;
    std::vector<std::string> idle_operators;           // they neither read nor write their arguments' memory
    std::unordered_map<std::string, uint8_t> methods;  // the Use for a method of a module, if not kRead
    // The code of the Python function that runs each `custom_op`. PyTorch may call it past its dispatcher.
    PyObject* custom_kernel;
  };
  static void configure(Rules rules);

  // From the first element of a tensor to past its last, in elements of its dtype.
  struct Extent {
    uint16_t dtype;
    int64_t begin;
    int64_t end;
    bool operator==(const Extent&) const = default;
  };
  struct Memory {
    WeakStorage storage;
    uint64_t data;
    uint64_t bytes;
    WeakStorage::Tenure tenure;
    bool is_on_host;
    bool is_new;                        // an operator made it during the capture
    const std::string* user = nullptr;  // the first operator or kernel that used it
    std::vector<Extent> used;
  };
  struct Module {
    Ref reference;  // weak
    uint8_t uses = 0;
  };

  // `is_probe` is for proving the layouts without a GPU: host memory counts as the device's. With `has_pool`,
  // what the capturing stream allocates will be known by its address, so it need not be marked as new.
  Capture(bool is_probe, bool has_pool);
  ~Capture() { stop(); }
  void stop();

  // For a kernel that does not go through PyTorch's dispatcher. `values` may be of any type.
  static void note_launch(std::string_view name, std::span<PyObject* const> values);

  // These may be used once it has stopped.
  // Whether the tensor lies in a part of its storage that was not used, as in one flat buffer for all
  // weights.
  [[nodiscard]] bool has_passed_over(PyObject* tensor) const;
  std::deque<Memory> memories;
  std::unordered_map<PyObject*, Module> modules;
  bool sees_frames = false;  // false if another tool has the place of our frame evaluator

 private:
  struct Shared;
  static Shared& shared();
  static Capture* current();

  static bool on_start(const void* call, std::string_view name, std::span<const operators::Value> arguments);
  static void on_return(const void* call, std::string_view name, std::span<const operators::Value> results);
  static void on_frame(_PyInterpreterFrame* frame) noexcept;
  static void on_entry(const Tree& tree, Scope& scope);

  void note_tensor(const char* impl, std::string_view user, bool counts_host);
  void note_tensors_in(PyObject* value, std::string_view user, int depth);
  void note_module(PyObject* module, uint8_t uses);
  static void note_modules_in(const Node& node, PyObject* value, Scope& scope);

  const bool is_probe_;
  const bool has_pool_;
  const std::thread::id thread_ = std::this_thread::get_id();
  const std::optional<uint64_t> number_;
  std::optional<evaluator::InPlace> evaluator_;
  std::unordered_map<const void*, size_t> known_at_start_;  // how many memories, by the call of an operator
  std::unordered_map<const char*, Memory*> latest_;         // by StorageImpl
  std::unordered_map<uint64_t, Memory*> first_owner_;       // by the address of the memory
};

}  // namespace tripguard
