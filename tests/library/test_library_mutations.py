"""A pin of each mutation case's function sees the mutation, unless that is no part of the function."""

import fnmatch
import json
import os
import subprocess
import sys

import pytest

pytest.importorskip("torch")

from mutations.cases import CASES

OUTSIDE_THE_PINNED_OBJECT = {
    "the state of the thread or the process": [
        *("grad_mode_*", "*_entered", "default_*_changed", "deterministic_*", "*_flag_changed"),
        *("function_mode_*", "process_group_started", "matmul_precision_changed", "autocast_dtype_changed*"),
        *("abc_registered_*", "random_global_shuffle"),
        *("*_switch_read", "*_switch_getter_called", "cudnn_benchmark_read", "anomaly_mode_read"),
        *("matmul_precision_read", "attention_backend_chosen_*"),
    ],
    "an argument, or its class": [
        *(
            "input_*",
            "inputs_*",
            "dynamic_shape_*",
            "argument_*",
            "sentinel_is_*",
            "written_*_becomes_read_*",
        ),
        *("objects_become_one", "object_joins_list", "twin_with_hook_shares_entry", "scalar_varying_*"),
        *("defaultdict_factory_replaced", "defaultdict_key_appears", "dict_popped_key_appears"),
        *("tensor_*_patched", "tensor_method_added_by_user_replaced", "subclass_torch_function_replaced"),
        *("method_hidden_on_an_argument", "dispatch_setting", "dispatch_handler_*"),
        "untraced_closure_of_another_layer",
    ],
    "what PyTorch's own functions call, or its dispatcher": [
        *("*_replaced_under_a_*", "kernel_replaced_behind_*", "setting_of_a_replaced_attention_kernel"),
        *("defaults_of_a_functional", "*_backward_setting", "composite_kernel_*"),
        *("builtin_operator_gains_*", "standard_library_global_changed"),
        *("untraced_function_under_a_utility_of_pytorchs", "untraced_branch_that_only_a_later_layer_takes"),
    ],
    "what the code finds only as it runs": [
        *("imported_module_replaced", "untraced_optional_import", "untraced_globals_call"),
        *("untraced_weak_reference", "untraced_environment_variable_through_a_helper"),
        *("same_code_with_other_globals", "untraced_object_behind_lru_cache", "untraced_file_*"),
        *("untraced_module_that_is_imported_by_name", "untraced_list_of_subclasses"),
        "untraced_check_against_an_abstract_class",
    ],
    "an annotation, or the order of equal sets": ["annotation_replaced", "*_set_reordered"],
    "a tensor's contents, the order of attributes, or the sign of a NaN": [
        *("untraced_value_of_a_tensor", "attributes_reordered_under_vars", "nan_changes_its_sign"),
    ],
    "the state of a logger or a file": ["untraced_text_in_memory", "untraced_level_of_a_logger"],
    "the state of another library's object": ["untraced_state_*"],
    "a seed that only the next call applies": [
        *("random_instance_reseeded", "random_instance_exchanged", "random_instance_sample"),
        "random_draws_around_a_seed",
    ],
}
NO_CHANGE_AT_ALL = ["equal_values", "fresh_instances", "model_copied_and_traced", "lazy_layer_initialised"]


@pytest.fixture(scope="module")
def outcomes():
    command = [sys.executable, os.path.join(os.path.dirname(__file__), "pin_mutations.py")]
    # The paths of this process, since those in its environment may be relative.
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


@pytest.mark.parametrize("name", CASES)
def test_a_pin_sees_the_mutation(outcomes, name):
    patterns = [pattern for group in OUTSIDE_THE_PINNED_OBJECT.values() for pattern in group]
    if name in NO_CHANGE_AT_ALL:
        assert outcomes[name] == "held"
    elif not CASES[name].changes_result or any(fnmatch.fnmatch(name, pattern) for pattern in patterns):
        assert outcomes[name] in ("held", "seen")
    else:
        assert outcomes[name] == "seen"
