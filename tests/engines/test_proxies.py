"""HTTPS goes through the usual proxy variables, and no proxy sees the key."""

import shutil
import socket
import socketserver
import ssl
import subprocess
import threading
from contextlib import closing, suppress
from urllib.parse import urlsplit

import pytest
from support.mock_services import Together

import cuelab
from cuelab import CuelabError
from cuelab.engines.server import connect


class Tunnel(socketserver.BaseRequestHandler):
    """Relays to the test's own service, and keeps all that the client sends."""

    def handle(self):
        proxy = self.server
        proxy.seen += self.request.recv(65536)
        if proxy.refuses:
            self.request.sendall(b"HTTP/1.1 407 No\r\nContent-Length: 0\r\n\r\n")
            return
        with socket.create_connection(("127.0.0.1", proxy.target)) as service:
            self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            threading.Thread(target=self.relay_back, args=(service,), daemon=True).start()
            while data := self.request.recv(65536):
                proxy.seen += data
                service.sendall(data)

    def relay_back(self, service):
        with suppress(OSError):
            while data := service.recv(65536):
                self.request.sendall(data)
            self.request.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def service(monkeypatch):
    if not shutil.which("openssl"):
        pytest.skip("openssl is not on PATH")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    files = "-addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    subprocess.run(f"{command} {files}".split(), check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("cert.pem", "key.pem")
    for name in ("https_proxy", "http_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    monkeypatch.setenv("SSL_CERT_FILE", "cert.pem")
    monkeypatch.setenv("CUELAB_API_KEY", "sesame-123")
    monkeypatch.setattr(connect, "_FIRST_PATIENCE", 0.1)
    with closing(Together(tls=tls)) as server:
        yield server


@pytest.fixture
def proxy(service):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as server:
        server.daemon_threads = True
        server.handle_error = lambda *_: None
        server.seen = b""
        server.refuses = False
        server.target = urlsplit(service.url).port
        server.url = f"http://me:hunter2@127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("variable", ["HTTPS_PROXY", "https_proxy", "ALL_PROXY"])
def test_https_is_tunnelled_and_each_secret_goes_to_its_owner(
    service, proxy, monkeypatch, variable
):
    monkeypatch.setenv(variable, proxy.url)
    cuelab.load_engine(service.name, engine=service.url)
    assert proxy.seen.count(f"CONNECT 127.0.0.1:{proxy.target} ".encode()) == len(service.log)
    assert b"Proxy-Authorization: Basic" in proxy.seen
    assert b"sesame" not in proxy.seen
    for _, _, headers, _ in service.log:
        assert headers["Authorization"] == "Bearer sesame-123"
        assert "Proxy-Authorization" not in headers


def test_plain_http_and_hosts_in_no_proxy_are_reached_directly(service, proxy, monkeypatch):
    for variable in ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"):
        monkeypatch.setenv(variable, proxy.url)
    with closing(Together()) as plain:
        cuelab.load_engine(plain.name, engine=plain.url)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    cuelab.load_engine(service.name, engine=service.url)
    assert service.log
    assert not proxy.seen


def test_a_proxy_s_failure_does_not_show_its_password(service, proxy, monkeypatch, caplog):
    proxy.refuses = True
    for url, message in [
        (proxy.url, "proxy answered HTTP 407"),
        (f"socks5{proxy.url[4:]}", "like"),
    ]:
        monkeypatch.setenv("HTTPS_PROXY", url)
        with pytest.raises(CuelabError, match=message) as error:
            cuelab.load_engine(service.name, engine=service.url)
        assert "hunter2" not in str(error.value) + caplog.text


def test_an_untrusted_certificate_gets_no_key(service, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE")
    with pytest.raises(CuelabError, match="certificate"):
        cuelab.load_engine(service.name, engine=service.url)
    assert not service.log
