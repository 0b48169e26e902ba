"""A made-up Linux machine, for the code that reads /proc, /sys and /dev."""

from fedkeel.process import machine


def pretend(monkeypatch, root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    monkeypatch.setattr(machine, "ROOT", root)
    monkeypatch.setattr(machine, "has_apple_gpu", lambda: False)
    for name in ("CUDA_VISIBLE_DEVICES", "KUBERNETES_SERVICE_HOST"):
        monkeypatch.delenv(name, raising=False)


def card(vendor, kind):
    """The files of one device on the PCI bus."""
    folder = "sys/bus/pci/devices/0000:01:00.0"
    return {f"{folder}/vendor": f"{vendor}\n", f"{folder}/class": f"{kind}\n"}
