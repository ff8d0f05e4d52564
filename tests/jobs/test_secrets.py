"""Keys, tokens and passwords reach the user's code, and nothing that is stored."""

import json
import os
import zipfile
from unittest import mock

import pytest
import torch
import yaml
from harness import TINY, Run
from tracked import JOB, PATIENT

from ddp_suite.jobs.config.arguments import parse, split_arguments
from ddp_suite.runs.credentials import concealed, revealed, scrubbed

NOTIFY = """
import json, logging
from ddp_suite.callbacks import Callback

class Notify(Callback):
    def __init__(self, fails=False, **settings):
        self.fails, self.settings = fails, settings

    def on_start(self, trainer):
        logging.getLogger("mine").warning("Calling with %s", self.settings)
        json.dump(self.settings, open("given.json", "w"))
        if self.fails:
            raise PermissionError(f"403 for {self.settings}")
"""
FILE = """notify:
  _target_: mine.Notify
  api_key: ${oc.env:KEY}
  page: https://host/${oc.env:SLACK_TOKEN}/hook
  again: ${.api_key}
  headers: {Authorization: Bearer hush-in-a-file}
"""
GIVEN = {
    "api_key": "hush-from-key",
    "page": "https://host/hush-from-slack/hook",
    "again": "hush-from-key",
    "headers": {"Authorization": "Bearer hush-in-a-file"},
    "database": "postgresql://me:hush-typed@host/db",
}
ENVIRONMENT = {"KEY": "hush-from-key", "SLACK_TOKEN": "hush-from-slack"}
TYPED = ["callbacks=notify", f"+callbacks.notify.database={GIVEN['database']}"]


@pytest.fixture
def shell(shell):
    shell.write({"mine.py": NOTIFY, "conf/callbacks/notify.yaml": FILE})
    return shell


@pytest.fixture
def environment():
    with mock.patch.dict(os.environ):
        yield os.environ


def take_given(shell):
    given = json.loads((shell.folder / "given.json").read_text())
    (shell.folder / "given.json").unlink()
    return given


def leaks(shell):
    def content(file):
        if not zipfile.is_zipfile(file):
            return file.read_bytes()
        with zipfile.ZipFile(file) as archive:
            return b"".join(map(archive.read, archive.namelist()))

    files = [file for file in shell.folder.rglob("*") if file.is_file() and file.name != "notify.yaml"]
    return [str(file.relative_to(shell.folder)) for file in files if b"hush" in content(file)]


@pytest.mark.slow
@pytest.mark.floors
def test_a_sweep_with_its_report_and_mlflow_stores_none(shell):
    job = [*JOB, PATIENT, *TYPED, "+callbacks.notify.token=hush-1,hush-2", "mlflow.tags.password=hush-tag"]
    shell.run("train", "-m", *job, "hydra.sweep.dir=sweep", env=ENVIRONMENT)
    assert take_given(shell) == GIVEN | {"token": "hush-2"}
    assert {"mlflow.db", "report.html", "multirun.yaml", "best.pt"} <= {
        file.name for file in shell.folder.rglob("*")
    }
    assert leaks(shell) == []


def test_a_resume_takes_each_from_the_environment_or_asks_for_it(shell):
    run = shell.train(*TINY, *TYPED, "trainer.max_steps=2", "hydra.output_subdir=.hydra", env=ENVIRONMENT)
    assert take_given(shell) == GIVEN
    stored = yaml.safe_load((run.path / "config.yaml").read_text())["callbacks"]["notify"]
    assert (stored["api_key"], stored["page"]) == ("<secret:KEY>", "https://host/<secret:SLACK_TOKEN>/hook")
    resume = ["train", "resume=run", "trainer.max_steps=null"]
    assert "Export KEY, or add callbacks.notify.api_key=..." in shell.refuse(*resume)
    again = [
        f"callbacks.notify.database={GIVEN['database']}",
        "callbacks.notify.headers.Authorization=hush-new",
    ]
    shell.run(*resume, *again, "backend.nproc=2", env=ENVIRONMENT)
    assert take_given(shell) == GIVEN | {"headers": {"Authorization": "hush-new"}}
    assert (run.result["resumed_at_steps"], leaks(shell)) == ([2], [])


@pytest.mark.slow
def test_an_error_that_quotes_one_is_stored_without_it(shell):
    shell.run(
        "train",
        "-m",
        *TINY,
        *TYPED,
        "+callbacks.notify.fails=true",
        "hydra.sweep.dir=sweep",
        env=ENVIRONMENT,
        status=1,
    )
    assert "403 for {'api_key': '***'" in Run(shell.folder / "sweep/0").result["error"]
    assert (take_given(shell), leaks(shell)) == (GIVEN, [])


@pytest.mark.slow
def test_fit_describes_its_objects_without_them(shell):
    script = """
import os, ddp_suite, kit
model = kit.PlainNet()
model.hub_token = os.environ["GIVEN"]
ddp_suite.fit(model, kit.patterns(), "run", trainer={"epochs": 1}, mlflow={"enabled": False}, resume=True)
"""
    shell.write({"script.py": script})
    shell.start(module="script", env={"PYTHONPATH": ".", "GIVEN": "hush-in-a-model"}).wait()
    assert "hub_token" in (shell.folder / "run/config.yaml").read_text()
    assert leaks(shell) == []


@pytest.mark.slow
def test_a_strangers_checkpoint_cannot_ask_for_one(shell):
    checkpoint = shell.train(
        "mlflow.enabled=false",
        "~callbacks.plots",
        "trainer.max_steps=1",
        "dataset.max_images=20",
        "backend.nproc=1",
    ).checkpoint()
    checkpoint["config"]["model"]["width"] = "<secret:HOME>"
    torch.save(checkpoint, shell.folder / "stranger.pt")
    assert "trust=true" in shell.refuse("export", "checkpoint=stranger.pt", "output=model.safetensors")


@pytest.mark.parametrize(
    "section",
    [
        *(
            {name: "hush"}
            for name in (
                "password",
                "apiKey",
                "X-Api-Key",
                "hf_token",
                "client_secret",
                "aws_secret_access_key",
                "slack_webhook",
                "api_key_prod",
                "OPENAI_API_KEY_2",
                "smtp_pass",
            )
        ),
        {"wandb_key": "hush0123456789abcdef"},
        {"secrets": {"wandb": "hush"}},
        {"tokens": {"slack": "hush"}},
        {"api_keys": ["hush1", "hush2"]},
        {"dsn": "host=db password=hush user=me"},
        {"auth": ["me", "hush"]},
        {"_args_": ["redis://:hush@host"]},
        {"mirrors": ["https://hush@host/a", "ftp://me:a/hush@host"]},
        {"url": "https://host/file?a=1&sig=hush&token=hush2"},
        {"note": "Server=a;Pwd=hush;Port=1"},
        {"any": "is hush-that-the-shell-expanded"},
    ],
    ids=str,
)
def test_is_concealed_and_comes_back(environment, section):
    environment["MY_API_TOKEN"] = "hush-that-the-shell-expanded"
    stored = concealed({"part": section})
    assert "hush" not in str(stored)
    assert concealed(stored) == stored
    assert revealed(stored["part"], "part") == section


def test_settings_that_only_sound_like_one_stay(environment):
    environment |= {"PWD": "/a/long/working/folder", "DB_PASSWORD": "data"}
    section = {
        "tokens": "performer",
        "num_tokens": 16,
        "n_token": 3,
        "secret_weight": "0.5",
        "forward_pass": "fast",
        "cls_token": "first",
        "use_auth_token": True,
        "label_key": "label",
    }
    section |= {"key": "image", "monkey": "a1" * 9, "token_file": "a.txt", "password": None, "root": "data"}
    section |= {
        "repository": "ssh://git@host/a",
        "store": "sqlite:////home/me@lab/a.db",
        "here": environment["PWD"],
    }
    raw = section | {"here": "${oc.env:PWD}", "other": "${oc.env:DB_PASSWORD}"}
    assert concealed(section | {"other": "data"}, raw) == section | {"other": "<secret:DB_PASSWORD>"}


def test_a_variable_that_only_ends_in_key_may_name_our_own_folders(environment):
    environment |= {"RUN_KEY": "2026-fold-3-of-many", "API_KEY": "hush-hush"}
    raw = {"dataset": {"root": "${oc.env:RUN_KEY}"}, "mlflow": {"run_name": "${oc.env:API_KEY}"}}
    stored = concealed({"dataset": {"root": "2026-fold-3-of-many"}, "mlflow": {"run_name": "hush-hush"}}, raw)
    assert stored == {"dataset": {"root": "2026-fold-3-of-many"}, "mlflow": {"run_name": "<secret:API_KEY>"}}
    assert scrubbed("in 2026-fold-3-of-many") == "in 2026-fold-3-of-many"


@pytest.mark.parametrize("typed", ["007", "a b", "é(=", "'quoted, too'", "1e3"])
def test_a_typed_password_keeps_its_spelling(environment, typed):
    arguments = split_arguments("train", [f"+part.password={typed}"])
    variable = parse(arguments.overrides[0]).value().removeprefix("${oc.env:").removesuffix("}")
    assert environment[variable] == typed.strip("'")
    assert typed not in arguments.text
