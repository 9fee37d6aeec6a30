"""An entry loads only if the files that had a part in it are unchanged, and loading imports none of them."""

import importlib
import sys
import time

import pytest

from tripguard._dynamo.saving import context

pytestmark = pytest.mark.filterwarnings("error::tripguard.TripguardWarning")

LIBRARY = """
class Base:
    def scale(self, x):
        return x * 2

def unused():
    return 1
"""
PROGRAM = """
    import helpers

    class Scaler(helpers.Base): ...

    scaler = Scaler()
    target = lambda x: scaler.scale(x)
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a module, which the next start imports anew."""
    names = set()

    def write(name, text, folder="checkout"):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / f"{name}.py").write_text(text)
        monkeypatch.syspath_prepend(tmp_path / folder)
        importlib.invalidate_caches()
        names.add(name)
        sys.modules.pop(name, None)

    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield write
    for name in names:
        sys.modules.pop(name, None)


def test_any_edit_to_a_file_that_had_a_part_is_a_miss(job, write):
    write("helpers", LIBRARY)
    assert job.run(PROGRAM).saved_entries == 1
    write("helpers", LIBRARY.replace("return 1", "return 3"))
    assert job.run(PROGRAM).traced == 1 and job.said == ["helpers.py has changed"]


def test_comments_a_move_and_other_files_hit(job, write):
    for text, folder, traced in (
        (LIBRARY, "checkout", 1),
        (f"# New.\n\n{LIBRARY}".replace("* 2", "* (2)"), "moved", 0),
    ):
        write("helpers", text, folder)
        write("other", f"NAME = {folder!r}", folder)
        assert job.run(f"    import other\n{PROGRAM}").traced == traced, job.said


def test_a_file_that_was_edited_after_its_import_vouches_for_nothing(job, write, tmp_path):
    write("helpers", LIBRARY)
    job.start(PROGRAM)
    time.sleep(0.02)  # the file system's clock is coarse
    (tmp_path / "checkout/helpers.py").write_text(LIBRARY + "EDITED = True")
    assert job.run(PROGRAM).saved_entries == 0 and "helpers.py has been edited since" in job.said[0]


def test_a_rejected_entry_imports_nothing(job, write):
    source = """
        IS_USED = True
        if IS_USED:
            import plugin

        def target(x):
            if IS_USED:
                from plugin import shift
                x = shift(x)
            return x * 2
    """
    for edited in (source, source.replace("= True", "= False")):
        write("plugin", "shift = lambda x: x + 1")
        assert job.run(edited).saved_entries == 1
    assert "plugin" not in sys.modules


def test_an_entry_whose_trace_imports_a_module_says_so(job, write):
    write("plugin", "shift = lambda x: x + 1")
    job.run("def target(x):\n    from plugin import shift\n    return shift(x)")
    assert job.unsaveable_entries == 1 and "Import plugin before the first call" in job.said[0]


def test_nothing_that_was_used_before_a_reset_is_loaded_again(job, monkeypatch):
    source = "target = lambda x: x + 1"
    assert job.run(source).run(source).loaded_entries == 1
    monkeypatch.setattr(context.UsedFiles, "__init__", lambda _: None)  # the process is the same
    assert job.run(source).traced == 1
    assert job.run(source).traced == 1
