"""Real FLARE processes whose only way to the coordinator is a proxy with a password, on a slow line."""

import sys

from deployment import LONG_HOST, Deployment, flags
from helpers import COMMAND, ROOT, people, run_network, write

import fedmerit

PROXY_PORT = 3128


def test_sites_finish_behind_a_proxy_at_2_mbit_with_100_ms_of_delay(
    sandbox, tmp_path, monkeypatch, sites=3
):
    tables = {f"s{number:02}": people(80, number) for number in range(sites)}
    files = {path.stem: path for path in write(tmp_path, tables)}
    federation = Deployment(sandbox, tmp_path, files, host=LONG_HOST)
    proxy = [sys.executable, ROOT / "tests" / "slow_proxy.py", f"{LONG_HOST}:{federation.port}"]
    sandbox.start([*proxy, PROXY_PORT, "ward:p@ss word", 2e6, 0.1], federation.log("proxy"))
    monkeypatch.setenv("FEDMERIT_PROXY", f"http://ward:p%40ss%20word@127.0.0.1:{PROXY_PORT}")
    federation.start("coordinator")
    federation.start(*files)
    options = {"label": "hired", "model": "glm", "measure": "none"}
    federation.submit("run", *flags(options))

    monkeypatch.setenv("FEDMERIT_PROXY", f"http://ward:outdated@127.0.0.1:{PROXY_PORT}")
    doctor = sandbox.start([*COMMAND, "doctor", federation.kits["s00"]], federation.log("doctor"))
    local = run_network(files, **options)
    assert doctor.wait() == 1
    refusal = federation.log("doctor").read_text()
    assert "407 Proxy Authentication Required" in refusal and "outdated" not in refusal

    assert "No answer" not in federation.finish("run")
    assert fedmerit.load(tmp_path / "run")["coefficients"] == local["coefficients"]
    assert "p%40ss" not in (federation.kits["s00"] / "flare.log").read_text()
