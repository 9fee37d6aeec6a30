"""Under a plain `enable()`, each scene asks of the GPU just what it does on stock.

A few do so with the cache on disk too. `compare.py` does that for all.
"""

import copy

import pytest
import torch

from tripguard._dynamo.hooks import features, survey

from .compare import play, problem
from .player import STEADY
from .scenes import SCENES
from .stand_in import NullGpu

HAS_PLANS = torch.__version__ >= "2.13"
HAS_TREE_PLANS = features.FEATURES["graph_trees"].is_written_for(survey.release())
RESTARTED = (
    "adamw_graphed",
    "override_on",
    "override_backward_off",
    "traced_streams",
    "large_vocabulary",
    "current_device",
)
NEWER_THAN_2_11 = ("traced_event", "threads_graphed", "override_on", "override_off", "override_backward_off")


@pytest.fixture(scope="module")
def records(request, gpu):
    """Stock's and Tripguard's, of the scenes that the selected tests need."""
    calls = (it.callspec for it in request.session.items if hasattr(it, "callspec"))
    selected = {it.params.get("scene") for it in calls}
    names = [it for it in SCENES if it in selected]
    stock, ours = play(gpu, "stock", names), play(gpu, "tripguard", names)
    return {name: (stock[name], ours[name]) for name in names}


@pytest.fixture(scope="module")
def restarts(gpu):
    return {engine: play(gpu, engine, RESTARTED) for engine in ("cold", "warm")}


@pytest.mark.parametrize("scene", SCENES)
def test_scene(records, scene):
    stock, ours = records[scene]
    if "error" in stock and scene in NEWER_THAN_2_11 and torch.__version__ < "2.14":
        pytest.skip("stock cannot play this scene")
    found = problem(scene, "tripguard", ours, stock)
    assert found is None, found
    assert (ours["graphs"], ours["fallback_entries"]) == (stock["graphs"], 0)
    assert stock["steady_counts"]["checks"] == 0

    counts = ours["steady_counts"]
    assert counts["direct_calls"] >= STEADY and counts["fed_graphs"] >= STEADY
    assert counts["planned_graphs"] == counts["fed_graphs"] * HAS_PLANS
    replaced_weights = 2 if scene == "new_weights_graphed" else 0
    assert counts["fast_checks"] == counts["checks"] - replaced_weights
    if scene.endswith("_graphed"):
        assert any("replay {" in line for step in ours["steps"] for line in step["log"])
        assert (counts["planned_replays"] > 0) == HAS_TREE_PLANS


@pytest.mark.skipif(torch.__version__ < "2.14", reason="the cache on disk needs PyTorch 2.14")
@pytest.mark.parametrize("scene", RESTARTED)
def test_scene_across_a_restart(records, restarts, scene):
    for engine, played in restarts.items():
        found = problem(scene, engine, played[scene], records[scene][0])
        assert found is None, f"{engine}: {found}"


@pytest.mark.skipif(torch.__version__ < "2.14", reason="the cache on disk needs PyTorch 2.14")
@pytest.mark.slow
def test_attention_starts_warm_where_pytorch_reorders_its_kernels(tmp_path, gpu, monkeypatch):
    monkeypatch.setenv("NULL_SM", "9")
    other = NullGpu(tmp_path)
    stock, _, warm = (play(other, it, ["attention"])["attention"] for it in ("stock", "cold", "warm"))
    assert problem("attention", "warm", warm, stock) is None


@pytest.mark.parametrize("scene", ["side_stream"])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("stream#1", "stream#0"),
        ("dev0", "dev1"),
        ("@1", "@0"),
        ("triton_poi", "triton_red"),
        ("other", "main"),
    ],
)
def test_a_difference_in_one_line_is_found(records, scene, old, new):
    stock, ours = copy.deepcopy(records[scene])
    assert problem(scene, "tripguard", ours, stock) is None
    log = ours["steps"][-1]["log"]
    index = next(index for index, line in enumerate(log) if old in line)
    log[index] = log[index].replace(old, new)
    assert problem(scene, "tripguard", ours, stock)
