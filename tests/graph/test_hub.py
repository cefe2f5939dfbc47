"""`hf://` addresses, with the real client and a stand-in for the hub on loopback."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, file_download

from ulpine.errors import UsageError
from ulpine.graph import hub

BODY = b"weights"


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.asked.append(self.path)
        self.send_response(200)
        for name, value in {"X-Repo-Commit": "a" * 40, "ETag": '"abc"', "Content-Length": len(BODY)}.items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(b"" if "broken" in self.path else BODY)

    def log_message(self, *_):
        pass


@pytest.fixture
def asked(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        template = f"http://127.0.0.1:{server.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(file_download.time, "sleep", lambda seconds: None)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server.asked
        server.shutdown()


@pytest.mark.parametrize(
    ("address", "path"),
    [
        ("o/r/onnx/m.onnx", "/o/r/resolve/main/onnx/m.onnx"),
        ("models/o/r/m.onnx", "/o/r/resolve/main/m.onnx"),
        ("datasets/o/r@v2/m.onnx", "/datasets/o/r/resolve/v2/m.onnx"),
        ("o/r@refs%2Fpr%2F1/m.onnx", "/o/r/resolve/refs%2Fpr%2F1/m.onnx"),
        ("o/r@refs/pr/1/onnx/m.onnx", "/o/r/resolve/refs%2Fpr%2F1/onnx/m.onnx"),
    ],
)
def test_an_address_is_read_as_the_hub_writes_it(asked, address, path):
    assert hub.download(f"hf://{address}").read_bytes() == BODY
    assert set(asked) == {path}


def test_a_download_that_keeps_breaking_is_no_bug_of_ulpines(asked):
    with pytest.raises(UsageError, match=r"download of hf://o/r/broken\.onnx failed .*check the connection"):
        hub.download("hf://o/r/broken.onnx")
