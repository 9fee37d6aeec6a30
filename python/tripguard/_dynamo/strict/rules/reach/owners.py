"""Whose code a module is, which decides whether the walk looks into it."""

import sys

# The parts of PyTorch that models are written in, and that users patch. The rest of it is the compiler.
_TORCH_API = (
    *("torch.nn", "torch.functional", "torch._tensor", "torch._jit_internal", "torch._VF", "torch._C"),
    *("torch.linalg", "torch.fft", "torch.special", "torch.signal", "torch.masked", "torch._lowrank"),
    *("torch.backends.opt_einsum", "torch.backends.mha", "torch.ao.nn"),
)
_MACHINERY = {"torch", "functorch", "triton", "tripguard", "numpy", "sympy", "typing_extensions"}


def _is_within(module: str, packages: tuple[str, ...]) -> bool:
    return any(module == it or module.startswith(f"{it}.") for it in packages)


def is_torch_api(module: object) -> bool:
    return module == "torch" or _is_within(str(module), _TORCH_API)


def is_users(module: object) -> bool:
    """The program's own code, or a library's."""
    package = str(module).partition(".")[0]
    if package in sys.stdlib_module_names:  # a script or a test may have the name of a standard module
        found = vars(sys.modules[package]) if package in sys.modules else {"__file__": ""}
        return not str(found.get("__file__", sys.base_prefix)).startswith(
            (sys.base_prefix, sys.base_exec_prefix)
        )
    return package not in _MACHINERY or _is_within(str(module), ("torch.testing",))


def is_open(module: object) -> bool:
    return is_torch_api(module) or is_users(module)
