"""Prints what the first `enable()` of a process changes in PyTorch beyond the manifest, and what stays."""

import importlib
import json
import pkgutil
import sys

import torch

import tripguard
from tripguard._dynamo.hooks import manifest, survey
from tripguard._dynamo.hooks.patches import name_of, target_of


def containers():
    """By name: every module of PyTorch's, and the classes, containers and config entries that those hold."""
    found = {}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "torch" and module is not None:
            found[id(module)] = name, vars(module)
            for key, value in list(vars(module).items()):
                if issubclass(type(value), type) and str(value.__module__).startswith("torch"):
                    found[id(value)] = f"{name}.{key}", vars(value)
                elif type(value) in (dict, list, set) and key != "__builtins__":
                    found[id(value)] = f"{name}.{key}", value
    return found | {id(it): (name, vars(it)) for name, it in torch._dynamo.config._config.items()}


def items(container):
    return {id(it): it for it in container} if type(container) in (list, set) else dict(container)


def main():
    # Importing a module of PyTorch's registers things with others. That is no change of ours.
    for module in pkgutil.walk_packages(tripguard.__path__, "tripguard."):
        if module.name.startswith(("tripguard._dynamo", "tripguard._collectors")):
            importlib.import_module(module.name)
    survey.Survey.take()
    from tripguard._collectors import auditing, observers

    rows = [it for it in survey.all_rows() if it.patched and name_of(it)]
    listed = {(id(it.owner()), name_of(it)) for it in rows}
    listed |= {(id(target_of(it)), "default") for it in rows if "settings" in it.needed_by}
    before = {address: (name, it, items(it)) for address, (name, it) in containers().items()}

    def changes():
        for address, (name, container, then) in before.items():
            now = items(container)
            for key in {*now, *then}:
                if now.get(key) is not then.get(key) and now.get(key) != then.get(key):
                    yield address, key, f"{name}.{key}"

    observers.add(auditing.Auditor(lambda: None))
    tripguard.enable()
    changed = list(changes())
    # PyTorch derives its pattern from the list of folders.
    folders, pattern = target_of(manifest.SKIPPED_FOLDERS), "SKIP_DIRS_RE"
    unlisted = [it[2] for it in changed if it[:2] not in listed and it[0] != id(folders) and it[1] != pattern]
    tripguard.disable()
    left = [it[2] for it in changes()]
    print(json.dumps({"changed": len(changed), "unlisted": unlisted, "left after disable": left}))


if __name__ == "__main__":
    main()
