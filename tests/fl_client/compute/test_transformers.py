"""Hugging Face models with no loss of the app's, and their exports."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model, set_peft_model_state_dict
from safetensors.torch import load_file
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    GPT2Config,
    GPT2LMHeadModel,
    T5Config,
    T5ForConditionalGeneration,
)

from fedkeel import App, UserError
from fedkeel.exports import Export
from fl_lab.results.exports import forms, inputs, trained_only, use
from tests.support.in_process import InProcessRun

SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 20}


def texts(size, seed, label=lambda tokens: tokens[0] % 3):
    random = torch.Generator().manual_seed(seed)
    lengths = torch.randint(3, 9, (size,), generator=random).tolist()
    return [(t := torch.randint(1, 20, (n,), generator=random), label(t)) for n in lengths]


def collate(samples):
    tokens, labels = zip(*samples, strict=True)
    ids = pad_sequence(tokens, batch_first=True)
    labels = pad_sequence(labels, True, -100) if labels[0].dim() else torch.stack(labels)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}


def gpt(setup):
    """Its config has one label, as distilgpt2's has."""
    return GPT2LMHeadModel(GPT2Config(n_embd=8, n_layer=1, n_head=2, vocab_size=20, num_labels=1))


def t5(setup):
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "vocab_size": 20}
    return T5ForConditionalGeneration(T5Config(**sizes, decoder_start_token_id=0))


def lora(setup, dtype=torch.float32, base_seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(base_seed)  # It stands for pretrained weights.
        base = BertForSequenceClassification(BertConfig(**SIZES, intermediate_size=8, num_labels=3))
    config = LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["query", "value"])
    return get_peft_model(base.to(dtype), config)


def federated(model, label=None, frozen="sent"):
    datasets = [texts(size, size, *filter(None, [label])) for size in (8, 12)]
    training = {"optimiser": "adamw", "lr": 0.02, "pass_batch_size": 5}
    app = App(model=model, collate=collate)
    return InProcessRun(datasets=datasets, app=app, training=training, frozen=frozen).run()


def everything(run):
    return collate([sample for data in run.datasets for sample in data])


@pytest.mark.parametrize(("model", "metrics"), [(gpt, set()), (t5, {"accuracy"})])
def test_a_language_models_own_loss_is_pooled_over_tokens(model, metrics):
    run = federated(model, label=lambda tokens: tokens)
    assert run.version.test_loss == pytest.approx(run.stock()(**everything(run)).loss.item(), 1e-4)
    assert run.version.metrics.keys() == metrics


@pytest.fixture(scope="module")
def adapted():
    return federated(lora, frozen="auto")


@pytest.mark.parametrize("with_app", [False, True])
def test_the_trained_tensors_alone_load_in_peft(adapted, with_app, tmp_path):
    file = tmp_path / "adapter.safetensors"
    trained_only.write(adapted.export(), file, adapted.app if with_app else App())
    tensors = load_file(file)
    assert len(tensors) == 6
    set_peft_model_state_dict(model := lora(None).eval(), tensors)
    assert model(**everything(adapted)).loss.item() == pytest.approx(
        adapted.version.test_loss, 1e-4
    )
    forms.module_of(Export.read(file), adapted.app)
    with pytest.raises(UserError, match="not those that it was trained with"):
        forms.module_of(Export.read(file), App(model=lambda setup: lora(setup, base_seed=1)))


@pytest.mark.parametrize("with_app", [False, True])
def test_frozen_weights_that_the_app_draws_at_random_are_kept(with_app, tmp_path):
    def model(setup):
        net = lora(setup)
        torch.nn.init.normal_(net.bert.pooler.dense.weight)
        return net

    run, file = federated(model, frozen="auto"), tmp_path / "adapter.safetensors"
    trained_only.write(run.export(), file, run.app if with_app else App())
    set_peft_model_state_dict(net := model(None).eval(), load_file(file))
    assert net(**everything(run)).loss.item() == pytest.approx(run.version.test_loss, 1e-4)


def test_a_frozen_tensor_that_is_not_the_apps_own_is_never_left_out(tmp_path):
    """As one from `model.weights`, or one that an earlier run has changed."""
    run, file, name = federated(lora), tmp_path / "a.safetensors", "pooler.dense.weight"
    export = run.export()
    (key,) = (key for key in export.tensors if key.endswith(name))
    export.tensors[key] = export.tensors[key] + 1
    with pytest.raises(UserError, match="give --app"):
        trained_only.write(export, file, App())
    trained_only.write(export, file, run.app)
    np.testing.assert_array_equal(load_file(file)[key], export.tensors[key])


@pytest.mark.parametrize("frozen", ["sent", "local", "auto"])
def test_a_bfloat16_base_stays_so_and_need_never_travel(frozen, tmp_path):
    run = federated(lambda setup: lora(setup, torch.bfloat16), frozen=frozen)
    on_server = {name for blob in run.blobs.values() for name in blob}
    assert any("word_embeddings" in name for name in on_server) == (frozen == "sent")
    forms.write(run.export(), file := tmp_path / "whole.safetensors", run.app)
    (model := lora(None, torch.bfloat16).eval()).load_state_dict(tensors := load_file(file))
    assert {t.dtype for name, t in tensors.items() if "embeddings" in name} == {torch.bfloat16}
    assert model(**everything(run)).loss.item() == pytest.approx(run.version.test_loss, 0.02)


def test_a_device_with_another_local_base_is_told_so():
    ours, theirs = (
        federated(lambda s, seed=seed: lora(s, base_seed=seed), frozen="local") for seed in (0, 1)
    )
    assert "frozen weights differ" in ours.manifest.difference(theirs.manifest)


def test_a_program_takes_any_length_and_gives_plain_scores(adapted, tmp_path):
    data, file = adapted.data["c1"], tmp_path / "model.pt2"
    forms.write(adapted.export(), file, adapted.app, [*data.batches(np.arange(7), 4, None)])
    ids = torch.randint(1, 20, (5, 40))
    given = {"input_ids": ids, "attention_mask": (ids > 5).long()}
    found = torch.export.load(file).module()(**given)
    torch.testing.assert_close(found, adapted.stock()(**given).logits)


def test_a_program_that_stock_pytorch_could_not_load_is_an_error(adapted, tmp_path):
    @torch.library.custom_op("apps::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    twice.register_fake(torch.empty_like)

    def model(setup):
        net = lora(setup)
        net.bert.pooler.register_forward_hook(lambda _, __, output: twice(output))
        return net

    examples = [*adapted.data["c1"].batches(np.arange(7), 4, None)]
    with pytest.raises(UserError, match=r"calls apps\.twice"):
        forms.write(
            adapted.export(), tmp_path / "m.pt2", replace(adapted.app, model=model), examples
        )
    assert not [*tmp_path.iterdir()]


def test_a_traced_language_model_predicts_and_is_not_scored_without_its_loss(tmp_path):
    run, file = federated(gpt, label=lambda tokens: tokens), tmp_path / "model.pt2"

    def without_mask(samples):
        return {key: v for key, v in collate(samples).items() if key != "attention_mask"}

    app = App(model=gpt, data=lambda *_: run.datasets[0], collate=without_mask)
    forms.write(run.export(), file, app, inputs.examples(tmp_path, run.config, app))
    assert use.predict(file, tmp_path, app)[1].shape[::2] == (8, 20)
    with pytest.raises(UserError, match="computes its own loss"):
        use.evaluate(file, tmp_path, app)
