"""A real S3 server on loopback. It needs s3fs, and SeaweedFS's `weed` on the PATH."""

import contextlib
import json
import shutil
import signal
import socket
import subprocess
import time

import pytest

from integration.harness import python

s3fs = pytest.importorskip("s3fs")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("weed"), reason="needs SeaweedFS")]

URL = "s3://fleet/cache"
JOB = """
import os, sys, torch, tripguard, warnings
warnings.showwarning = lambda text, kind, *_: kind is tripguard.TripguardWarning and print("warning", text)
tripguard.enable(cache=sys.argv[1])
x = torch.ones(3)
for function in (lambda x: x.sin(), lambda x: x.cos()):
    assert torch.equal(torch.compile(function, backend="aot_eager")(x), function(x))
    if sys.argv[2:]:
        os.kill(*map(int, sys.argv[2:]))
print("traced", tripguard.stats().entries)
"""


def free_ports(count):
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [it.getsockname()[1] for it in servers]


@pytest.fixture
def server(job, tmp_path, monkeypatch):
    services = [f"{it}.port{kind}" for it in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(services, free_ports(8), strict=True))
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    variables = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy", "AWS_ENDPOINT_URL": endpoint}
    variables |= {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_DEFAULT_REGION": "us-east-1",
        "no_proxy": "127.0.0.1",
    }
    variables |= {"FSSPEC_S3_ENDPOINT_URL": endpoint, "TRIPGUARD_CACHE_KEY": "one secret"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    user = {
        "name": "tests",
        "credentials": [{"accessKey": "dummy", "secretKey": "dummy"}],
        "actions": ["Admin"],
    }
    (tmp_path / "s3.json").write_text(json.dumps({"identities": [user]}))
    options = ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3", "-s3.config=s3.json", "-s3.port.iceberg=0"]
    options += ["-master.telemetry=false", "-master.volumeSizeLimitMB=16", "-dir=."]
    options += [f"-{name}={it}" for name, it in ports.items()]
    with subprocess.Popen(["weed", "server", *options], cwd=tmp_path, stderr=subprocess.DEVNULL) as process:
        try:
            process.files = s3fs.S3FileSystem(endpoint_url=endpoint, key="dummy", secret="dummy")
            for _ in range(120):
                assert process.poll() is None
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", ports["s3.port"])):
                    break
                time.sleep(0.5)
            process.files.mkdir("fleet")
            process.files.pipe_file("fleet/ready", bytes(2**16))
            # A new server can take over 10 s for its first writes in parallel, and a job would give up on it.
            process.files.pipe({f"fleet/warm/up/{it}": bytes(2**12) for it in range(8)})
            yield process
        finally:
            process.kill()


@pytest.fixture
def on_a_new_machine(tmp_path_factory):
    (program := tmp_path_factory.mktemp("job") / "job.py").write_text(JOB)

    def run(*arguments):
        folder = str(tmp_path_factory.mktemp("machine"))
        return python(program, URL, *arguments, TORCHINDUCTOR_CACHE_DIR=folder, timeout=120).splitlines()

    return run


def test_a_fleet_starts_from_s3_until_a_byte_is_altered(server, on_a_new_machine):
    assert on_a_new_machine() == ["traced 2"] and on_a_new_machine() == ["traced 0"]
    assert "2 entries" in python("-m", "tripguard", "cache", "info", URL)
    name = server.files.glob("fleet/cache/**/*.tripguard")[0]
    data = bytearray(server.files.cat_file(name))
    data[len(data) // 2] ^= 1
    server.files.pipe_file(name, bytes(data))
    warning, traced = on_a_new_machine()
    assert "damaged" in warning and traced == "traced 1" and on_a_new_machine() == ["traced 0"]


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
def test_a_server_that_goes_half_way_costs_one_warning(server, on_a_new_machine, how):
    warning, traced = on_a_new_machine(server.pid, int(how))
    assert URL in warning and traced == "traced 2"
