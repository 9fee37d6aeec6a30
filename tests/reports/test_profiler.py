import base64
import functools
import gc
import json
import os
import pathlib
import re
import shutil
import subprocess
import weakref

import pytest

from tripguard._reports import pages, profiles, terminal, trimming

torch = pytest.importorskip("torch")
nn = torch.nn

X = torch.ones(2, 2)
AWKWARD = "</script><script>document.title='run'</script>[bold]\x1b"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(2, 2) for _ in range(3))
        self.options = {AWKWARD: "a"}

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x * ord(self.options[AWKWARD])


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
    header = {"command": [AWKWARD], "rank": None, "seconds": 600.0, "torch": "2", "python": "3"}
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


def decorated(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs) + 1

    return wrapper


class Broken(nn.Module):
    @decorated
    def forward(self, x):
        return x.sum().item() * x.max().item() * x  # two breaks


def looping(x):
    for _ in range(2):
        x = x + x.sum().item()
    return x


def troubled():
    """A job with a little of all that a profile shows."""
    exercise()
    broken, skipped = torch.compile(Broken(), backend="eager"), torch.compile(looping, backend="eager")
    trained = torch.compile(lambda x: x.sin().sum(), backend="aot_eager")
    for _ in range(12):
        broken(X), skipped(X)
        trained(torch.ones(2, requires_grad=True)).backward()


def test_each_frame_counts_each_call_once(profiler):
    step = torch.compile(Broken(), backend="eager")
    for _ in range(112):
        step(X)
    functions = profiler.report()["functions"]
    assert {it["calls"] for it in functions} == {112}
    assert len({it["name"] for it in functions}) == len(functions) >= 4
    (forward,) = (it for it in functions if it["name"] == "Broken.forward")
    (found,) = forward["graph_breaks"]
    assert (found["count"], found["calls"], found["at"]["text"][-12:]) == (1, 112, "# two breaks")
    assert "item" in found["reason"]
    assert [it["calls"] for it in profiler.report()["advice"]] == [112]


def test_a_break_in_an_installed_package_is_placed_in_the_users_code(profiler):
    library = {"torch": torch}
    text = "def helper(x):\n    torch._dynamo.graph_break()\n    return x + 1"
    exec(compile(text, "/somewhere/site-packages/library.py", "exec"), library)
    torch.compile(library["helper"], backend="eager")(X)
    (advice,) = profiler.report()["advice"]
    assert advice["at"]["text"].startswith('torch.compile(library["helper"]')
    assert "library.py:2" in advice["remedy"]


def test_frames_that_never_compiled_and_phases_are_listed(profiler):
    troubled()
    torch.compile(lambda: (yield X), backend="eager")().__next__()
    report = profiler.report()
    never = {it["name"]: it for it in report["never_compiled"]}
    assert (never["looping"]["eager_calls"], never["looping"]["at"]["text"]) == (12, "x = x + x.sum().item()")
    assert "item" in never["looping"]["reason"] and "generator" in never["<lambda>"]["reason"]
    functions = {it["name"]: it for it in report["functions"]}
    assert [functions["looping"][key] for key in ("calls", "eager_calls", "entries")] == [12, 12, 0]
    assert functions["looping"]["eager_seconds"] > 0
    for it in functions.values():
        assert sum(it["compile_phases"].values()) == pytest.approx(it["compile_seconds"])
        rows = it["compiles"] + it["backward_compiles"]
        assert sum(row["seconds"] for row in rows) == pytest.approx(it["compile_seconds"])
    trained = functions["<lambda>"]
    assert [key for key, it in trained["compile_phases"].items() if it] == [
        "tracing",
        "guards",
        "aot_autograd",
        "codegen",
    ]
    assert [it["seconds"] for it in trained["backward_compiles"]] == [
        trained["compiles"][0]["backward_seconds"]
    ]


def test_eager_calls_are_still_counted_once_they_are_no_longer_timed(profiler):
    with torch._dynamo.config.patch(recompile_limit=1):
        limited, skipped = (
            torch.compile(lambda x: x + 1, backend="eager"),
            torch.compile(looping, backend="eager"),
        )
        for _ in range(100):
            limited(X), limited(X.int()), skipped(X)
    functions = {it["name"]: (it["calls"], it["eager_calls"]) for it in profiler.report()["functions"]}
    assert functions == {"<lambda>": (200, 100), "looping": (100, 100)}


def test_modules_that_share_a_wrapper_have_their_own_eager_calls(profiler):
    with torch._dynamo.config.patch(recompile_limit=1):
        first, second = (torch.compile(it, backend="eager") for it in (nn.Tanh(), nn.Sigmoid()))
        for step in (first, first, second, second, second):
            step(X)
    functions = {it["name"]: (it["calls"], it["eager_calls"]) for it in profiler.report()["functions"]}
    assert functions == {"Tanh.forward": (2, 0), "Sigmoid.forward": (3, 3)}


def test_few_eager_calls_through_a_wrapper_are_misses(profiler, monkeypatch):
    from tripguard._collectors import misses

    seen, pass_over = [], misses.pass_over
    monkeypatch.setattr(misses, "pass_over", lambda *given: seen.append(None) or pass_over(*given))
    with torch._dynamo.config.patch(recompile_limit=1):
        for layer in (nn.Tanh(), nn.Sigmoid(), nn.ReLU()):
            step = torch.compile(layer, backend="eager")
            for _ in range(2000):
                step(X)
    calls = {it["name"]: it["eager_calls"] for it in profiler.report()["functions"]}
    assert (calls["Tanh.forward"], sum(calls.values())) == (0, 4000)
    assert 1900 < calls["ReLU.forward"] <= 2000
    assert len(seen) < 120


def test_the_attempt_that_met_the_limit_is_shown_as_no_recompile(profiler, capsys):
    with torch._dynamo.config.patch(recompile_limit=3):
        step = torch.compile(lambda x: x + 1, backend="eager")
        step(X), step(X.int()), step(X.long()), step(X.double())
    terminal.show_profile(report := whole(profiler))
    (function,) = report["functions"]
    assert (function["recompiles"], function["abandoned_recompiles"]) == (3, 1)
    assert report["advice"][0]["problem"].startswith("2 recompiles")
    assert re.search(r"<lambda> +4 +3 +2 ", capsys.readouterr().err)
    assert "<td>4<td>3<td>2" in pages.profile_page(report)


def test_the_time_per_call_has_the_slow_checks(profiler):
    exercise()
    (function,) = profiler.report()["functions"]
    assert function["guard_seconds_per_call"] * 99 == pytest.approx(function["guard_seconds"])


def test_a_report_has_every_field_that_the_first_release_wrote(profiler):
    first = json.loads((pathlib.Path(__file__).parent / "first_release_profile.json").read_text())
    troubled()
    report = whole(profiler)
    assert first["functions"][0].keys() <= report["functions"][0].keys()
    compiles = [row for it in report["functions"] for row in it["compiles"]]
    assert first["functions"][0]["compiles"][0].keys() <= compiles[0].keys()


def test_a_report_of_500_functions_stays_small(profiler, capsys):
    troubled()
    report = whole(profiler)
    (net,) = (it for it in report["functions"] if it["name"] == "Net.forward")
    net |= {"guards": net["guards"] * 10, "compiles": net["compiles"] * 20}
    report |= profiles.assemble([net | {"name": f"Net{number}.forward"} for number in range(500)], [], 60.0)
    cut = trimming.trimmed(report, 9_500_000)
    assert 5e6 < len(json.dumps(cut, indent=1)) < 9.5e6
    assert len(pages.profile_page(report).encode()) < 10e6
    assert cut["functions"][0]["guards"] == net["guards"]
    assert all(
        len(it["guards"]) + it["left_out"].get("guards", 0) == len(net["guards"]) for it in cut["functions"]
    )
    terminal.show_profile(report)
    assert len(capsys.readouterr().err.splitlines()) < 250


def test_the_documented_schema_names_every_field(profiler):
    def fields(value):
        if isinstance(value, dict):
            return set(value).union(*map(fields, value.values()))
        return set().union(*map(fields, value)) if isinstance(value, list) else set()

    troubled()
    manual = (pathlib.Path(__file__).parents[2] / "docs" / "reports-reference.md").read_text()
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
    assert text.index("What to change") < text.index("Recompiles")


def test_a_terminal_is_left_showing_the_advice(profiler, capsys, monkeypatch):
    troubled()
    for name, value in {"FORCE_COLOR": "1", "TTY_COMPATIBLE": "1", "TERM": "xterm", "COLUMNS": "80"}.items():
        monkeypatch.setenv(name, value)
    terminal.show_profile(report := whole(profiler))
    lines = re.sub(r"\x1b\[[\d;]*m", "", capsys.readouterr().err).splitlines()
    assert lines[-3 * len(report["advice"]) - 1] == "What to change"
    assert any(re.match(r" *Net.forward +100 +1 ", it) for it in lines)


def test_it_says_when_nothing_is_worth_changing(profiler, capsys):
    torch.compile(Net(), backend="eager")(X)
    terminal.show_profile(whole(profiler))
    assert "Nothing is worth changing" in capsys.readouterr().err
    assert "Nothing is worth changing" in pages.profile_page(whole(profiler))


PROBE = """<script>
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const net = all("details.function").find((it) => it.querySelector("h2").textContent.startsWith("Net."));
const seen = {folded: !net.open};
location.hash = document.querySelector(".mark.recompile").hash;
dispatchEvent(new Event("hashchange"));
const input = net.querySelector(".guards input");
const visible = () => all(".guards p", net).filter((it) => it.checkVisibility());
seen.closed = visible().length;
seen.linked = document.querySelector(location.hash).checkVisibility();
const box = (it) => it.getBoundingClientRect();
const isInLane = (it) => box(it).width && box(it).right <= box(it.parentElement).right;
const marks = all(".track .mark").filter(isInLane);
seen.marks = [...new Set(marks.map((it) => it.classList[1]))].sort();
seen.advice = all("#advice li").filter((it) => box(it).bottom < innerHeight).length;
seen.bars = all(".modules .bar span", net).slice(0, 3).map((it) => Math.round(box(it).width));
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
    troubled()
    report = whole(profiler)
    report["functions"].sort(key=lambda it: it["name"] == "Net.forward")
    report["functions"][-1]["modules"] = [
        {"module": f"m{guards}", "guards": guards, "seconds": seconds}
        for guards, seconds in [(900, 1e-6), (30, 0.0), (1, 4e-6)]
    ]
    text = pages.profile_page(report)
    assert not re.search(r"""(src|href)=["'](?!#)|url\(|@import""", text)
    page = tmp_path / "page.html"
    page.write_text(text.replace("</body>", PROBE), encoding="utf-8")
    command = [browser, "--headless", "--disable-gpu", f"--user-data-dir={tmp_path / 'user'}", "--dump-dom"]
    command += ["--disable-background-networking", "--disable-component-update", "--no-first-run"]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server", "--window-size=1280,800"]
    if os.geteuid() == 0:
        command.append("--no-sandbox")  # Chromium has no sandbox for root
    shown = subprocess.run([*command, page.as_uri()], capture_output=True, text=True, timeout=300, check=True)
    assert json.loads(base64.b64decode(re.search(r"SEEN([\w+/=]+)", shown.stdout)[1])) == {
        "closed": 0,
        "folded": True,
        "linked": True,
        "marks": ["backward", "eager", "first", "recompile"],
        "advice": len(report["advice"]) or "some",
        "bars": [80, 20, 0],
        "layers[2].bias float32": ["self.layers[2].bias"],
        "options [BOLD] ==": [f"self.options[{AWKWARD!r}]"],
        "no such guard": [],
        "requests": 0,
        "title": f"Tripguard profile: {AWKWARD[:-1]}\\x1b",
    }
