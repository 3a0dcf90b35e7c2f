import importlib
import json
import shutil
import subprocess
import sys

import pytest
import torch

from analognn.remote import NoReplyError, RemoteDevice, serve, session

FREE = "tcp/127.0.0.1:0"


def test_sessions_use_one_endpoint_and_never_scout_whatever_the_config_says():
    wish = {"scouting": {"multicast": {"enabled": True}}, "metadata": {"room": "B12"}}
    server = json.loads(str(session.server_config(session.LOOPBACK, wish, 1024)))
    client = json.loads(str(session.client_config(session.LOOPBACK, wish, 1024, 1)))
    assert (server["listen"]["endpoints"], server["connect"]["endpoints"]) == (["tcp/127.0.0.1:7447"], [])
    assert (client["listen"]["endpoints"], client["connect"]["endpoints"]) == ([], ["tcp/127.0.0.1:7447"])
    for config in (server, client):
        assert config["scouting"]["multicast"]["enabled"] is config["scouting"]["gossip"]["enabled"] is False
        assert config["metadata"] == {"room": "B12"}


@pytest.mark.parametrize("endpoint", ["tcp/0.0.0.0:7447", "tcp/[::]:7447", "tls/localhost.invalid:7447"])
def test_an_address_beyond_loopback_must_be_asked_for(endpoint):
    # The check alone, which opens no socket.
    with pytest.raises(ValueError, match=r"not a loopback address.*public=True"):
        session.listening_endpoint(endpoint, public=False)
    assert session.listening_endpoint(endpoint, public=True) == endpoint


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "lab/*"}, "cannot be a name"),
        ({"listen": "127.0.0.1:0"}, "is not an endpoint"),
        ({"listen": "tcp/127.0.0.1:99999"}, "is not an endpoint"),
        ({"max_bytes": 0}, "max_bytes=0 must be"),
        ({"config": {"transprot": {}}}, "not a Zenoh configuration.*transprot"),
        ({"config": "missing.json5"}, "cannot be read"),
    ],
)
def test_bad_server_settings_are_refused_by_name(settings, message):
    with pytest.raises(ValueError, match=message):
        serve(torch.neg, **{"name": "chip", "listen": FREE} | settings)


@pytest.mark.parametrize("settings", [{"timeout": 0}, {"timeout": float("nan")}, {"retries": -1}, {"connect": "7447"}])
def test_bad_client_settings_are_refused_before_any_call(settings):
    with pytest.raises(ValueError, match=r"must be|not an endpoint"):
        RemoteDevice("chip", **settings)


def test_a_port_is_taken_until_its_server_closes():
    with serve(torch.neg, "chip", listen=FREE) as server, pytest.raises(ValueError, match="Cannot listen on"):
        serve(torch.neg, "other", listen=server.endpoint)
    with serve(torch.neg, "other", listen=server.endpoint), RemoteDevice("other", server.endpoint) as device:
        assert device(torch.tensor(2)) == -2


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make certificates")
def test_tls_and_a_password_let_in_only_the_right_client(tmp_path):
    def certificate(name, *options):
        files = ["-keyout", f"{name}.key", "-out", f"{name}.pem", "-subj", f"/CN={name}"]
        command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
        subprocess.run([*command, *files, *options], cwd=tmp_path, check=True, capture_output=True)

    certificate("ca")
    extensions = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
    certificate("server", "-CA", "ca.pem", "-CAkey", "ca.key", *extensions)
    (tmp_path / "users.txt").write_text("trainer:right\n")
    tls = {"listen_certificate": str(tmp_path / "server.pem"), "listen_private_key": str(tmp_path / "server.key")}
    transport = {"link": {"tls": tls}, "auth": {"usrpwd": {"dictionary_file": str(tmp_path / "users.txt")}}}
    file = tmp_path / "server.json5"
    file.write_text(f"// saved by Notepad\r\n{{transport: {json.dumps(transport)}}}", encoding="utf-8-sig")

    def client(password, timeout):
        link = {"tls": {"root_ca_certificate": tmp_path / "ca.pem"}}
        auth = {"usrpwd": {"user": "trainer", "password": password}} if password else {}
        return RemoteDevice(
            "chip", server.endpoint, timeout=timeout, config={"transport": {"link": link, "auth": auth}}
        )

    with serve(torch.neg, "chip", listen="tls/127.0.0.1:0", config=file) as server:
        assert client("right", 30)(torch.tensor(2)) == -2
        for password in ("wrong", None):
            with pytest.raises(NoReplyError, match="nothing was sent"):
                client(password, 0.5)(torch.tensor(2))


def test_without_the_extra_the_import_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "zenoh", None)
    monkeypatch.delitem(sys.modules, "analognn.remote")
    with pytest.raises(ImportError, match=r'needs zenoh.*pip install "\.\[remote\]"'):
        importlib.import_module("analognn.remote")
