"""Loading the libraries that only some exports need."""

import os

from fl_lab.results.exports import optional


def test_onnx_runtime_is_loaded_with_its_telemetry_off(monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    monkeypatch.setattr(optional, "import_module", lambda _: os.getenv("ORT_DISABLE_TELEMETRY"))
    assert optional.require("onnxruntime") == "1"
