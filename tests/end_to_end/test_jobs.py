"""Four real jobs, as `examples/` has them. Each export gives the run's scores without Fedkeel."""

import csv
import io
import json
import runpy
import shutil

import pytest
import torch
from safetensors.torch import load_file
from sklearn import metrics
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from fedkeel import Setup
from tests.support.daemons import answer, complaint, succeeds
from tests.support.paths import ROOT

EXAMPLES = ROOT / "examples"


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(name, data, *overrides):
    settings = (f"--set={item}" for item in (f"simulation.data={data}", *overrides))
    file = EXAMPLES / name / "federation.toml"
    succeeds("run", file, "--out=run", "--set=simulation.processes=1", *settings)
    return [*map(json.loads, answer("history", "run", "--json").splitlines())]


def script(name, file="app.py"):
    return runpy.run_path(EXAMPLES / name / file)


@pytest.mark.parametrize("name", ["finetune", "lora", "language_model", "detection", "flower"])
def test_each_app_is_short(name):
    assert len((EXAMPLES / name / "app.py").read_text().splitlines()) < 60


@torch.no_grad()
@pytest.mark.long
def test_a_resnet_across_hospitals(images, tmp_path):
    import timm

    for number, site in enumerate(("north", "south")):
        for file in images.rglob("*.png"):
            if int(file.stem) < 10 and int(file.stem) % 2 == number:
                (folder := tmp_path / "sites" / site / file.parent.relative_to(images)).mkdir(
                    parents=True, exist_ok=True
                )
                shutil.copy(file, folder)
    small = "model.settings.pretrained=false", "model.image_size=32", "rounds=3"
    rows = run("finetune", "sites", *small, "simulation.partition=folders")
    best = max(rows, key=lambda row: row["validation"]["metrics"]["f1"])
    assert (best["validation"]["samples"], best["test_samples"]) == (20, 100)
    answer("export", "run", "--version=best", "--out=model.safetensors")
    model = timm.create_model("resnet18", num_classes=10).eval()
    model.load_state_dict(load_file("model.safetensors"))
    scale = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    prepare = transforms.Compose([transforms.Resize(32), transforms.ToTensor(), scale])
    batches = {
        site: next(iter(DataLoader(ImageFolder(f"sites/{site}/test", prepare), 50)))
        for site in ("north", "south")
    }
    batches["all"] = [*map(torch.cat, zip(*batches.values(), strict=True))]
    for site, (inputs, target) in batches.items():
        scores = model(inputs).double().softmax(1)
        found, guesses = best["client_metrics"].get(site, best["metrics"]), scores.argmax(1)
        assert found.pop("confusion") == metrics.confusion_matrix(target, guesses).tolist()
        assert found == pytest.approx(
            {
                "accuracy": metrics.accuracy_score(target, guesses),
                "f1": metrics.f1_score(target, guesses, average="macro"),
                "balanced_accuracy": metrics.balanced_accuracy_score(target, guesses),
                "auroc": metrics.roc_auc_score(target, scores, multi_class="ovr"),
            },
            abs=1e-3,
        )
    answer("report", "run", "--out=report.html")
    page = (tmp_path / "report.html").read_text()
    parts = "Confusion matrix", "ROC curves", "All together", "Validation f1", "<td>south</td>"
    assert [part for part in parts if part not in page] == []
    assert f"Round {best['round']}, the best on the validation samples" in page


@pytest.mark.long
def test_lora_on_text(tmp_path):
    from peft import PeftModel
    from transformers import AutoModelForSequenceClassification

    try:
        app = script("lora")
        base = AutoModelForSequenceClassification.from_pretrained(app["BASE"], num_labels=3)
    except OSError:
        pytest.skip("the pretrained text model cannot be downloaded")
    script("lora", "sample.py")["write"](tmp_path / "tickets")
    last = run("lora", "tickets", "rounds=2", "training.steps=3", "training.lr=0.01")[-1]
    assert sum(file.stat().st_size for file in tmp_path.glob("run/server/blobs/*")) < 2e6
    flag = f"--app={EXAMPLES / 'lora' / 'app.py'}"
    assert "give --app, or --trained-only" in complaint(
        "export", "run/server", "--out=m.safetensors"
    )
    answer("export", "run", "--trained-only", flag, "--out=adapter")
    assert (tmp_path / "adapter" / "adapter_model.safetensors").stat().st_size < 170_000

    classes = ["billing", "delivery", "login"]
    files = sorted(tmp_path.glob("tickets/*/test.csv"))
    rows = [row for file in files for row in csv.DictReader(file.read_text().splitlines())]
    inputs = app["tokenizer"]([row["text"] for row in rows], padding=True, return_tensors="pt")
    target = torch.tensor([classes.index(row["topic"]) for row in rows])
    with torch.no_grad():
        output = PeftModel.from_pretrained(base, "adapter")(**inputs, labels=target)
    guesses = output.logits.argmax(1)
    assert last["test_loss"] == pytest.approx(output.loss.item(), 1e-4)
    assert last["metrics"]["f1"] == pytest.approx(
        metrics.f1_score(target, guesses, average="macro")
    )
    printed = answer("predict", "adapter/adapter_model.safetensors", "tickets/east", flag)
    predicted = [row["class"] for row in csv.DictReader(io.StringIO(printed))]
    assert predicted == [classes[guess] for guess in guesses[:24]]


@torch.no_grad()
@pytest.mark.long
def test_detection(tmp_path):
    script("detection", "sample.py")["write"](tmp_path / "shapes")
    last = run("detection", "shapes", "rounds=4")[-1]
    assert last["test_loss"] is None
    assert last["metrics"]["map_50"] > 0.3
    answer("export", "run", "--version=best", "--out=model.safetensors")
    app, setup = script("detection"), Setup(classes=["disc", "square"])
    (model := app["model"](setup)).load_state_dict(load_file("model.safetensors"))
    _, test = app["data"](tmp_path / "shapes", setup)
    scores = app["evaluate"](model.eval(), [app["collate"](test)])
    assert last["metrics"] == pytest.approx({name: float(v) for name, v in scores.items()}, 1e-3)
    assert "map" in answer("history", "run").splitlines()[0]


@pytest.mark.long
def test_a_flower_client(images):
    first, *_, last = run("flower", images)
    assert last["accuracy"] > 0.4
    assert last["loss"] < first["loss"]
    answer("export", "run", "--out=model.safetensors")
    task = script("flower", "task.py")
    (net := task["Net"]()).load_state_dict(load_file("model.safetensors"))
    scores = task["test"](net, DataLoader(task["load_data"](images)[1], 50))
    assert (last["test_loss"], last["accuracy"]) == pytest.approx(scores, 1e-4)
