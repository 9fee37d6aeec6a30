// Does the work of a `CUDAGraphNode`, which is one recorded CUDA graph: checks that it fits, and replays it.
#pragma once

#include "plan/trees.h"

namespace tripguard {

// A dict's key with its hash, which would otherwise take a call of Python on each lookup.
class Key {
 public:
  explicit Key(PyObject* key) : key_(key), hash_(PyObject_Hash(key)) {
    if (hash_ == -1) throw PythonError();
  }
  // Borrowed. Null if the key is absent, even from a `defaultdict`, or if `dict` is null or no dict.
  [[nodiscard]] PyObject* find_in(PyObject* dict) const;

 private:
  PyObject* key_;
  Py_hash_t hash_;
};

// The answer to one of PyTorch's questions, or else that only PyTorch can give it.
enum class Answer : uint8_t { yes, no, unknown };

// The search for a recording that fits one call. PyTorch repeats it from the start if it is given up, and
// must then get the answers that it would have got at first.
//
// From 2.16, asking whether an output is dead can detach it, and so free others. That is harmless as long as
// every output so far has been dead, since those stay dead. Once one has been live, we detach no more.
struct Search {
  Trees& trees;
  PyObject* inputs;
  bool may_detach = true;
};

// It holds only what cannot change once the graph is recorded, and is owned by PyTorch's node. `Recording` in
// `plans/descriptions.py` explains the fields.
class Recording {
 public:
  static constexpr const char* kName = "tripguard._core.Recording";

  explicit Recording(const Ref& description) : Recording(description, Record(description.get())) {}
  static Ref call(Call /*call*/) { raise(PyExc_TypeError, "a recording is replayed by its tree"); }
  [[nodiscard]] std::array<PyObject*, 1> references() const { return {description_.get()}; }

  // Made on first use, and valid while `node` lives. Null if only PyTorch can replay this node.
  static const Recording* of(PyObject* node, const Trees& trees);

  [[nodiscard]] const Key& id() const { return id_; }
  [[nodiscard]] PyObject* children() const { return children_; }
  // Whether the inputs are where they were, and the outputs that were dead when this was recorded are dead.
  [[nodiscard]] Answer fits(Search& search) const;
  // Whether the outputs of every graph from the root to this one are dead.
  [[nodiscard]] Answer has_only_dead_outputs(Search& search) const { return are_dead(path_outputs_, search); }

  // These two follow `fits`, and together empty `inputs`.
  void release_inputs(Trees& trees, PyObject* inputs) const;
  [[nodiscard]] Ref replay(Trees& trees, PyObject* node, PyObject* inputs) const;

 private:
  struct FixedInput {
    explicit FixedInput(Record record)
        : position(record.integer("position")), address(static_cast<uint64_t>(record.integer("address"))) {}
    int64_t position;
    uint64_t address;
  };

  // An output of this graph, or of one before it on the path.
  struct PathOutput {
    explicit PathOutput(Record record);
    [[nodiscard]] Answer is_dead(Search& search) const;
    [[nodiscard]] Answer is_only_cached(const Trees& trees) const;

    PyObject* references;
    PyObject* cached;
    int64_t position;
  };

  Recording(Ref description, Record record);
  static Answer are_in_place(const std::vector<FixedInput>& fixed, const Search& search);
  static Answer are_dead(const std::vector<PathOutput>& outputs, Search& search);
  void require_freed_inputs(Trees& trees, PyObject* inputs) const;
  void copy_inputs(const Trees& trees, PyObject* node, PyObject* inputs) const;
  [[nodiscard]] Ref make_outputs(const Trees& trees, PyObject* node) const;

  Ref description_;
  Key id_;
  PyObject* children_;
  PyObject* cached_outputs_;
  int64_t input_count_;
  bool has_kernels_;
  bool copies_plainly_;
  std::vector<FixedInput> pooled_;
  std::vector<FixedInput> fixed_;
  std::vector<PathOutput> dead_before_;
  std::vector<PathOutput> dead_after_;
  std::vector<PathOutput> path_outputs_;
  std::vector<int64_t> released_;
  std::vector<int64_t> copied_;
  std::vector<int64_t> not_copied_;
  std::span<PyObject* const> destinations_;
  std::span<PyObject* const> constant_outputs_;
};

}  // namespace tripguard
