"""LoRA on distilgpt2. Needs `pip install transformers peft`.

Each site has a train.txt and a test.txt, with one text a line.

python examples/language_model/sample.py notes
fedkeel run examples/language_model/federation.toml --set simulation.data=notes --out runs/lm
fedkeel export runs/lm --trained-only --out adapter
"""

from pathlib import Path

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

import fedkeel

BASE = "distilbert/distilgpt2"
tokenizer = AutoTokenizer.from_pretrained(BASE)
tokenizer.pad_token = tokenizer.eos_token


def model(setup: fedkeel.Setup):
    base = AutoModelForCausalLM.from_pretrained(BASE)
    return get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))


def data(folder: Path, setup: fedkeel.Setup):
    def read(name: str) -> list:
        lines = (folder / name).read_text(encoding="utf-8-sig").splitlines()
        return [tokenizer(line, truncation=True) for line in lines if line.strip()]

    return read("train.txt"), read("test.txt")


collate = DataCollatorForLanguageModeling(tokenizer, mlm=False)
app = fedkeel.App(model=model, data=data, collate=collate)
