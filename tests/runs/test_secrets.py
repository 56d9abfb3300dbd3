"""No file, message or table shows a secret, and no config or record can block a run."""

import argparse
import dataclasses
import json
from pathlib import Path

import attrs
import pytest
from omegaconf import OmegaConf
from support import echo, load, run

import fnhooks as fh
from fnhooks.__main__ import main
from fnhooks.engine import messages
from fnhooks.runs import configs, record

SECRET = "s3cr3t-of-mine"


@pytest.fixture(autouse=True)
def new_process():
    yield
    messages.known_secrets.clear()


@dataclasses.dataclass
class Login:
    who: str = dataclasses.field(default=SECRET, repr=False)
    hf_token: str = "other-" + SECRET[::-1]
    lr: float = 0.1


@attrs.frozen
class AttrsLogin:
    who: str = attrs.field(default=SECRET, repr=False)


def train(config, steps=4, step=echo, folder="a"):
    saves = fh.every(2)(fh.checkpoint(folder), fh.save_best(folder, "loss", mode="max"))
    return run(fh.chain(saves, fh.run_record(folder, config)), steps, step=step, resume=folder)


def leaks():
    return {path.name for path in Path("a").iterdir() if SECRET.encode() in path.read_bytes()}


def fail(state, batch):
    raise KeyError(f"{'x' * 1980} {SECRET}")


@pytest.mark.parametrize(
    "config",
    [
        {"copy": f"Bearer {SECRET}", "hub": [{"wandbApiKey": SECRET}]},
        {"secrets": {"db": [SECRET]}},
        {"x-api-key": SECRET},
        {"argv": ["push", "--token", SECRET]},
        argparse.Namespace(HF_TOKEN=SECRET),
        Login(),
        AttrsLogin(),
        OmegaConf.structured(Login),
        OmegaConf.create({"b": "to ${a}", "a": "${oc.env:MINE}", "c": ["x${oc.env:MINE}"]}),
        OmegaConf.create({"a": "${oc.env:MINE}", "part": {"b": "to ${a}"}}).part,
    ],
)
def test_a_secret_is_in_no_file(config, monkeypatch):
    monkeypatch.setenv("MINE", SECRET)
    train(config)
    with pytest.raises(KeyError):
        train(config, 6, fail)
    assert not leaks()
    assert SECRET[:6] not in Path("a/run.json").read_text()
    assert "***" in str(load("a/best-loss.pt")["config"])


def test_a_hidden_field_may_lead_back_to_its_owner():
    login = Login()
    login.who = login
    assert configs.to_json_value(login)["who"] == "***"


def test_other_settings_stay():
    config = {"max_tokens": 5, "eos_token": "end", "sort_key": "length", "tokenizer": "gpt2-large"}
    config |= {"think_token": "<think>", "use_auth_token": True, "token": None, "x": "bad token: y"}
    assert configs.to_json_value(config) == config


@pytest.mark.parametrize("name", ["key", "neptune_key", "mlflowKey", "token_write"])
def test_what_looks_like_a_credential_is_masked_under_any_key_or_token(name):
    config = {"wandb": {name: "0a1b2c3d4e" * 4}, "other": {name: "layer1_attention_output"}}
    assert configs.to_json_value(config) == config | {"wandb": {name: "***"}}


def test_a_password_that_is_a_word_leaves_longer_words_alone():
    config = {"password": "resnet", "model": "resnet50", "copy": "-p resnet"}
    assert list(configs.to_json_value(config).values()) == ["***", "resnet50", "-p ***"]


def test_a_stored_secret_is_not_passed_on_and_a_new_one_is_no_change(monkeypatch, capsys, caplog):
    with monkeypatch.context() as unmasked:
        unmasked.setattr(configs, "to_json_value", lambda value: value)
        unmasked.setattr(record, "masked", lambda value, *secrets: value)
        train(dataclasses.asdict(Login(hf_token=SECRET + "2")))
    old_files = leaks()
    assert "run.json" in old_files
    assert main(["a", "--json"]) == 0
    assert SECRET + "2" not in capsys.readouterr().out
    messages.known_secrets.clear()
    train(Login("rotated-1", "rotated-2"))
    assert "config" not in caplog.text
    train(Login("rotated-3", "rotated-4", lr=0.2), 6)
    assert leaks() <= old_files - {"run.json", "best-loss.pt"}
    assert "lr" in caplog.text
    assert SECRET not in caplog.text


@pytest.mark.parametrize("command", ["false --token abc", ["false", "--api-key", "abc def"]])
def test_a_failed_command_does_not_show_its_token(command):
    with pytest.warns(UserWarning, match="false") as caught:
        run(fh.run_command(command), 1)
    assert "abc" not in str(caught[0].message)


@pytest.mark.parametrize(
    "text",
    [
        "x --password='abc def' y",
        "env HF_TOKEN=abc x",
        "curl -H 'Authorization: Bearer abc'",
        "{'api_key': 'abc'}",
        "see 'https://me:abc@host/x'",
    ],
)
def test_a_message_hides_secrets_and_cannot_steer_the_terminal(text, caplog):
    messages.logger.warning("%s \x1b[2J", text)
    assert "abc" not in caplog.text
    assert caplog.messages[0].endswith(r" \x1b[2J")
    assert "abc" not in messages.describe([text])


def test_a_config_without_an_end_is_refused_by_name():
    cycle, deep, wide = {}, {}, {}
    cycle["me"] = cycle
    for _ in range(2000):
        deep = {"d": deep}
    for _ in range(41):
        wide = {"a": wide, "b": wide}
    for config, word in [(cycle, "itself.*'me'"), (deep, "100 levels"), (wide, "shared")]:
        with pytest.raises(ValueError, match=f"config.*{word}"):
            fh.run_record("a", config)


@pytest.mark.filterwarnings("ignore:fnhooks")
@pytest.mark.parametrize(
    "damage",
    [
        '"config": ' + '{"a":' * 5000 + "1" + "}" * 5000,
        '"config": ' + '{"a":' * 400 + "1" + "}" * 400,
        '"seconds": 1' + "0" * 400,
        '"step": "x"',
        '"run_id": [], "seconds": {}, "max_steps": [1], "best": {"\\u001b": {"value": []}}',
        '"attempts": [{"status": [], "git": 1, "error": {}, "config_changes": 3}]',
    ],
    ids=range(6),
)
def test_a_damaged_record_blocks_neither_the_table_nor_a_resume(damage, capsys):
    train({"lr": 1}, 2)
    train({"lr": 2}, 2, folder="b")
    path = Path("a/run.json")
    path.write_text(f"{path.read_text().rstrip()[:-1]}, {damage}}}")
    assert main(["a", "b"]) == main(["a"]) == 0
    out = capsys.readouterr().out
    assert "\nb " in out
    assert "\x1b" not in out
    train({"lr": 1})
    assert json.loads(path.read_text())["step"] == 4
