"""One line of advice for each usual cause of a recompile."""

SIZES = ("size", "size_0_or_1", "fixed_size", "weight_size")
"""The kinds of change to a tensor's sizes. Dynamic shapes remove only the first."""

_ALL_DYNAMIC = (
    "Or make every size dynamic, at the price of slower compiles: pass dynamic=True or, if a library calls "
    "torch.compile for you, set torch._dynamo.config.assume_static_by_default = False."
)

ADVICE = {
    "size": "A size varies: call torch._dynamo.mark_dynamic(tensor, dim) on each such tensor before the "
    f"first call, or pad to a few fixed sizes. {_ALL_DYNAMIC}",
    "size_0_or_1": "A size of 0 or 1 is compiled apart from all others, even with dynamic shapes: pad it to "
    "2, or send only one of the two cases through the compiled code. If both need it, warm up each.",
    "fixed_size": "The code needs this size's exact value, as for a loop over it, so dynamic shapes cannot "
    "help: use tensor operators there, or pad to a few fixed sizes. If it only happened to equal such a "
    "size, under dynamic=True, set torch.fx.experimental._config.use_duck_shape = False.",
    "weight_size": "The sizes of parameters and buffers are compiled in, even with dynamic shapes: keep them "
    "fixed, or set torch._dynamo.config.force_parameter_static_shapes = False and compile with dynamic=True.",
    "shape": "The code or an operator branches on a size: pad, or warm up each case.",
    "view": "Dynamic shapes also guard the tensor that an input is a view of, and its offset there: pass a "
    ".clone() of the view.",
    "rank": "Each number of dimensions is compiled apart: reshape before the call.",
    "stride": "The memory layout varies: call .contiguous() before the call.",
    "dtype": "Convert to one dtype and device before compiling, and before each call.",
    "requires_grad": "Freeze or unfreeze before compiling, or expect one compile for each setting.",
    "counter": "An int on a module or in a global is compiled in as a constant: keep a counter in a tensor "
    "(register_buffer), or update it outside the compiled code.",
    "number": "A Python number is compiled in as a constant: if it keeps changing, hold it in a tensor.",
    "function": "A new function or lambda is compiled anew: define it once, and pass data as tensors.",
    "freed": "The code was compiled for one object, such as a new lambda or class on each call: make it once "
    "and keep it.",
    "hook": "Hooks are compiled in: register them before compiling, and switch them with a tensor.",
    "training": "train() and eval() take one compile each, and both are kept.",
    "state": "Each grad mode, autocast setting and the like takes one compile: warm up under the one in use.",
    "length": "Lists and dicts are unrolled: keep their length fixed, stack the items into a tensor, or "
    "append outside the compiled code.",
    "attribute": "The code depends on which keys, attributes and arguments there are: give it the same ones, "
    "in the same way, on each call.",
    "order": "The code walks this dict, so its order is compiled in: give the keys or the keyword arguments "
    "in one order.",
    "aliasing": "Pass either one object or separate ones, the same way on each call.",
    "environment": "Read the environment variable once, outside the compiled code.",
    "backend": "Each backend and set of options is compiled apart: call torch.compile once, and reuse "
    "what it returns.",
    "limit": "Remove the cause of the recompiles that used up the limit, or raise "
    "torch._dynamo.config.recompile_limit.",
    "new_frame": "Code after a graph break is compiled when it is first reached: warm up each branch, or "
    "remove the graph break.",
    "cached_float": "Stock PyTorch gets the graph for an earlier value from AOTAutograd's cache: set "
    "torch._dynamo.config.specialize_float = True, or run with Tripguard.",
    "random": "Stock PyTorch draws while compiling, and replays that: draw outside the compiled code.",
}

# Marking the tensor alone makes PyTorch raise, if the code checks its size against the number.
FOR_A_COPIED_SIZE = f"A size varies, and a Python number with it: pad to a few fixed sizes. {_ALL_DYNAMIC}"

FOR_EQUAL_SIZES = (
    "These were equal in the compiled call, so dynamic shapes took them for one size: set "
    "torch.fx.experimental._config.use_duck_shape = False, or warm up with sizes that differ."
)

FOR_OTHER_KEYS = (
    "The code depends on which keys or keyword arguments there are: give it the same ones on each call, or "
    "add to the dict outside the compiled code."
)

FOR_ANY_CHANGE = (
    "The value is compiled in as a constant: keep it the same from call to call, or use it outside the "
    "compiled code."
)

MOVE_THE_CALL = (
    "move this line's call out of the compiled code: compile only the network, or make the call in a "
    "function under @torch.compiler.disable."
)
"""For a cause inside an installed package, whose code the user cannot change."""

FOR_A_SHARED_LIMIT = (
    "For a limit of its own, compile a plain function that calls it, such as `lambda x: model(x)`."
)

_PRINT_OUTSIDE = "Print or warn outside the compiled code, or only `if not torch.compiler.is_compiling()`."

FOR_BREAKS = (
    (r"torch\._dynamo\.(graph_break|skip_frame)", "Remove that call."),
    (
        r"torch\.(compiler|_dynamo)\.disable",
        "Call the disabled function outside the compiled code, or make it a custom operator "
        "(torch.library.custom_op).",
    ),
    (
        r"logging\.Logger|Logger not supported",
        "Log outside the compiled code, or only `if not torch.compiler.is_compiling()`.",
    ),
    # Dynamo can defer only a call that has no keywords, and whose arguments are tensors or constants.
    (
        r"`print` with argument types \[('(Tensor|Parameter|str|int|float|bool|NoneType)'(, )?)*\] "
        r"\(has_kwargs False\)",
        "Print outside the compiled code, or add print to "
        "torch._dynamo.config.reorderable_logging_functions.",
    ),
    (r"`print`|`_?warnings\.warn|reorder a debugging function", _PRINT_OUTSIDE),
    (
        r"Data.dependent (branching|jump)",
        "The code branches on a tensor's value: compute both sides and choose with torch.where, or use "
        "torch.cond.",
    ),
    (
        r"\.item\(\)|\.tolist\(\)|_local_scalar_dense",
        "Keep the value in a tensor and read it outside the compiled code, or set "
        "torch._dynamo.config.capture_scalar_outputs = True.",
    ),
    (
        r"Dynamic shape operator",
        "The result's size depends on data: mask with torch.where, or set "
        "torch._dynamo.config.capture_dynamic_output_shape_ops = True.",
    ),
)
"""Pairs of a regular expression for Dynamo's reason, and the advice. The first match wins."""
FOR_ANY_BREAK = (
    "Dynamo cannot trace this: move it out of the compiled code, or write it with PyTorch's operators."
)

FOR_GUARDS = {
    "replaced": "Change it in place, as with tensor.copy_(), and keep the object.",
    "live": "Its guards run on each call: pass the same object each time, or pass one tensor in "
    "place of many values.",
}
