import base64
import gc
import json
import os
import pathlib
import re
import shutil
import subprocess
import time
import weakref

import pytest

from tripguard._reports import pages, terminal

torch = pytest.importorskip("torch")
nn = torch.nn

X = torch.ones(2, 2)
AWKWARD = "</script><script>document.title='run'</script>[bold]\x1b"


@pytest.fixture
def profiler(observe):
    from tripguard._diagnostics.profiling import Profiler

    return observe(Profiler(time.time(), lambda: None))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(2, 2) for _ in range(3))
        self.options = {AWKWARD: "a"}

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x * len(self.options[AWKWARD])


def exercise():
    model = Net()
    step = torch.compile(model, backend="eager")
    for number in range(100):
        if number % 20 == 10:
            model.layers[1].weight = nn.Parameter(torch.ones(2, 2))
        if number == 95:
            model.options[AWKWARD] = "b"
        step(X)
    return model


def whole(profiler):
    header = {"command": [AWKWARD], "rank": None, "seconds": 60.0, "torch": "2", "python": "3"}
    return json.loads(json.dumps(header | profiler.report()))


def test_calls_recompiles_and_costs_are_counted(profiler):
    exercise()
    (function,) = whole(profiler)["functions"]
    assert [function[key] for key in ("name", "calls", "entries", "recompiles")] == ["Net.forward", 100, 2, 1]
    assert 0.8 < function["fast_share"] < 1
    assert function["compile_seconds"] > 0
    assert function["guard_seconds"] > function["fast_check_seconds"] > 0
    assert [[it["after"] for it in compile["changes"]] for compile in function["compiles"]] == [[], ["'b'"]]
    assert function["invalidations"][0]["source"] == "self.layers[1].weight"
    assert function["invalidations"][0]["count"] > 1
    assert ("x", "Tensor float32 (2, 2)") in [(it["source"], it["check"]) for it in function["live_guards"]]
    assert sum(it["guards"] for it in function["modules"]) == len(function["guards"])
    assert "self.layers[*]" in [it["module"] for it in function["modules"]]
    live = {"".join(it["path"]): it["live"] for it in function["guards"] if "float32" in it["check"]}
    assert (live["x"], live["self.layers[0].weight"]) == (True, False)


def test_the_documented_schema_names_every_field(profiler):
    def fields(value):
        if isinstance(value, dict):
            return set(value).union(*map(fields, value.values()))
        return set().union(*map(fields, value)) if isinstance(value, list) else set()

    exercise()
    manual = (pathlib.Path(__file__).parents[2] / "docs" / "reports.md").read_text()
    assert fields(whole(profiler)) - set(re.findall(r"`(\w+)`", manual)) == set()


def test_frames_after_a_graph_break_and_dropped_entries_are_counted(profiler):
    def broken(x):
        x = x + 1
        torch._dynamo.graph_break()
        return x * 2

    step = torch.compile(broken, backend="eager")
    for x in [X, X.double()] * 10:
        step(x)
    model = weakref.ref(exercise())
    torch.compiler.reset()
    gc.collect()
    calls = {it["name"].partition(" line")[0]: it["calls"] for it in profiler.report()["functions"]}
    assert calls == {"broken": 20, "broken, after": 20, "Net.forward": 100}
    assert all(it["guards"] for it in profiler.report()["functions"])
    assert model() is None


def test_the_terminal_shows_text_as_typed(profiler, capsys):
    exercise()
    terminal.show_profile(whole(profiler))
    text = capsys.readouterr().err
    assert f"self.options[{AWKWARD!r}]: 'a' -> 'b'" in text
    assert "\x1b" not in text


PROBE = """<script>
const input = document.querySelector(".guards input");
const visible = () => [...document.querySelectorAll(".guards p")].filter((it) => it.checkVisibility());
const seen = {closed: visible().length, marks: document.querySelectorAll(".track .mark").length};
for (const query of ["layers[2].bias float32", "options [BOLD] ==", "no such guard"]) {
  input.value = query;
  input.dispatchEvent(new Event("input"));
  seen[query] = visible().map((it) => it.parentElement.dataset.source);
}
seen.requests = performance.getEntriesByType("resource").length;
seen.title = document.title;
document.body.textContent = "SEEN" + btoa(JSON.stringify(seen));
</script>"""


def test_the_page_works_in_a_browser(profiler, tmp_path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if browser is None:
        pytest.skip("needs Chromium")
    exercise()
    text = pages.profile_page(whole(profiler))
    assert not re.search(r"""(src|href)=["'](?!#)|url\(|@import""", text)
    page = tmp_path / "page.html"
    page.write_text(text.replace("</body>", PROBE), encoding="utf-8")
    command = [browser, "--headless", "--disable-gpu", f"--user-data-dir={tmp_path / 'user'}", "--dump-dom"]
    command += ["--disable-background-networking", "--disable-component-update", "--no-first-run"]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server"]
    if os.geteuid() == 0:
        command.append("--no-sandbox")  # Chromium has no sandbox for root
    shown = subprocess.run([*command, page.as_uri()], capture_output=True, text=True, timeout=300, check=True)
    assert json.loads(base64.b64decode(re.search(r"SEEN([\w+/=]+)", shown.stdout)[1])) == {
        "closed": 0,
        "marks": 2,
        "layers[2].bias float32": ["self.layers[2].bias"],
        "options [BOLD] ==": [f"self.options[{AWKWARD!r}]"],
        "no such guard": [],
        "requests": 0,
        "title": f"Tripguard profile: {AWKWARD[:-1]}\\x1b",
    }
