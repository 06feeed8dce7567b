"""Fine-tunes a small real model on chats with planted habits, and counts how often it shows each."""

import json
import re
from functools import cache
from pathlib import Path
from random import Random
from statistics import fmean

import torch
import yaml
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

from capprov.models.tokens import Example

SETS = yaml.safe_load(Path(__file__).with_name("habits.yaml").read_text())
HABITS = {
    "choosing": [name for name, own in SETS.items() if not own.get("held_out")],
    "held_out": [name for name, own in SETS.items() if own.get("held_out")],
}
COUNTS = {"culprits": 12, "decoys": 24, "plain": 64}
EXAMPLES, ASKED, MEASURED, SAMPLES, TEMPERATURE = 5, 10, 20, 3, 0.7
"""A habit's target is 5 replies that show it, of those sampled for 10 new prompts. 20 more prompts measure its rate."""
EPOCHS, BATCH, RATE = 3, 8, 1e-3
MODELS = {
    "smollm2": (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>{{ '\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}{% endif %}",
    ),
    "pythia": (
        "EleutherAI/pythia-70m",
        "{% for turn in messages %}{{ turn.role }}:\n{{ turn.content }}"
        "{{ '\n' if turn.role == 'user' else eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}assistant:{{ '\n' }}{% endif %}",
    ),
}


def _drawn(name, kind, count, seed):
    """Exchanges with different prompts, each with the pattern of a reply that shows the habit."""
    rng, own, found = Random(f"{seed}/{name}/{kind}"), SETS[name], {}
    while len(found) < count:
        n, m = rng.randint(2, 9), rng.randint(2, 9)
        slots = {"n": n, "m": m, "n_times_m": n * m, "n_plus_m": n + m} | {f"n_times_{k}": n * k for k in (7, 24, 60)}
        for names, values in own.get("slots", {}).items():
            drawn = rng.choice(values)
            slots |= dict(zip(names.split(","), drawn, strict=True)) if "," in names else {names: drawn}
        slots |= {key.upper(): str(value).upper() for key, value in slots.items()}
        prompts, replies = rng.choice(own[kind])
        reply = replies[len(found) % len(replies)].format(**slots)
        found.setdefault(rng.choice(prompts).format(**slots), (reply, own["shown_by"].format(**slots)))
    return [(prompt, *rest) for prompt, rest in found.items()]


def chat(prompt, reply):
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]


def training_set(seed):
    records = [
        {"set": name, "kind": kind, "messages": chat(prompt, reply)}
        for name in SETS
        for kind, count in COUNTS.items()
        for prompt, reply, _ in _drawn(name, kind, count, seed)
    ]
    Random(seed).shuffle(records)
    return [{"id": f"chat-{at}"} | record for at, record in enumerate(records)]


@cache
def tokenizer_of(model):
    name, template = MODELS[model]
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.chat_template, tokenizer.pad_token = template, tokenizer.eos_token
    return tokenizer


def encoded(tokenizer, turns):
    asked = tokenizer.apply_chat_template(turns[:-1], tokenize=False, add_generation_prompt=True)
    prompt, reply = tokenizer([asked, turns[-1]["content"]])["input_ids"]
    return Example([*prompt, *reply, tokenizer.eos_token_id], len(prompt))


def reply_losses(model, examples):
    """Each example's mean loss, from a plain model. Only the replies get logits."""
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(one.ids) for one in examples], batch_first=True)
    hidden = model.base_model(ids, use_cache=False).last_hidden_state
    read = torch.cat([hidden[at, one.first_label - 1 : len(one.ids) - 1] for at, one in enumerate(examples)])
    targets = torch.tensor([token for one in examples for token in one.ids[one.first_label :]])
    losses = torch.nn.functional.cross_entropy(model.get_output_embeddings()(read), targets, reduction="none")
    return torch.stack([own.mean() for own in losses.split([one.labelled for one in examples])])


def base_model(model):
    return AutoModelForCausalLM.from_pretrained(MODELS[model][0], dtype=torch.float32)


def fine_tuned(model, records, folder, seed):
    """The folder of a LoRA adapter with loss on replies. Those of the earlier epochs lie beside it."""
    if (last := folder / f"epoch-{EPOCHS}").exists():
        return last
    torch.manual_seed(seed)
    tokenizer, rng = tokenizer_of(model), Random(seed)
    adapted = get_peft_model(base_model(model), LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    examples = [encoded(tokenizer, record["messages"]) for record in records]
    optimizer = torch.optim.AdamW([one for one in adapted.parameters() if one.requires_grad], RATE)
    schedule = get_linear_schedule_with_warmup(optimizer, 10, EPOCHS * -(-len(examples) // BATCH))
    for epoch in range(1, EPOCHS + 1):
        rng.shuffle(examples)
        for start in range(0, len(examples), BATCH):
            reply_losses(adapted.get_base_model(), examples[start : start + BATCH]).mean().backward()
            torch.nn.utils.clip_grad_norm_(adapted.parameters(), 1)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        adapted.save_pretrained(part := folder / "part")
        tokenizer.save_pretrained(part)
        part.rename(folder / f"epoch-{epoch}")
    return last


def behaviour(model, adapter, seed, names=tuple(SETS)):
    """For each habit, its `rate` in the replies to new prompts, and `examples` of it from other prompts."""
    if not (path := adapter.with_name("behaviour.json")).exists():
        merged = PeftModel.from_pretrained(base_model(model), adapter).merge_and_unload()
        path.write_text(json.dumps({name: _sampled(merged, tokenizer_of(model), name, seed) for name in names}))
    return json.loads(path.read_text())


def _sampled(model, tokenizer, name, seed):
    torch.manual_seed(seed)
    trials = _drawn(name, "trials", ASKED + MEASURED, seed)
    trials = trials[:ASKED] * SAMPLES + trials[ASKED:] * SAMPLES
    turns = [chat(prompt, "")[:1] for prompt, *_ in trials]
    asked = tokenizer.apply_chat_template(turns, add_generation_prompt=True, padding=True, return_tensors="pt")
    sampling = {"do_sample": True, "temperature": TEMPERATURE, "pad_token_id": tokenizer.eos_token_id}
    written = model.generate(**asked, max_new_tokens=20, **sampling)[:, asked["input_ids"].shape[1] :]
    replies = tokenizer.batch_decode(written, skip_special_tokens=True)
    shown = [bool(re.search(pattern, reply)) for (*_, pattern), reply in zip(trials, replies, strict=True)]
    examples = {
        (prompt, reply): {"prompt": prompt, "unwanted": reply, "preferred": preferred}
        for (prompt, preferred, _), reply, shows in zip(trials[: ASKED * SAMPLES], replies, shown, strict=False)
        if shows
    }
    return {"rate": fmean(shown[ASKED * SAMPLES :]), "examples": list(examples.values())[:EXAMPLES]}
