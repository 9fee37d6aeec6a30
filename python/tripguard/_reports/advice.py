"""One line of advice for each usual cause of a recompile."""

ADVICE = {
    "size": "A size varies: call torch._dynamo.mark_dynamic(tensor, dim) before the first call, or pad to a "
    "few fixed sizes.",
    "shape": "The code branches on a size, or a size is 0 or 1, which is always compiled apart: pad, or warm "
    "up each case.",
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
    "length": "Lists and dicts are unrolled: keep their length fixed, or stack the items into a tensor.",
    "aliasing": "Pass either one object or separate ones, the same way on each call.",
    "environment": "Read the environment variable once, outside the compiled code.",
    "backend": "Each backend and set of options is compiled apart: call torch.compile once, and reuse "
    "what it returns.",
    "random": "Stock PyTorch draws while compiling, and replays that: draw outside the compiled code.",
}
