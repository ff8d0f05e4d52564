"""What keeps the package and its manual in order."""

import ast
import graphlib
import importlib.metadata
import re
import sys
from pathlib import Path

import pytest
import yaml
from harness import REPOSITORY, TINY
from packaging.requirements import Requirement
from packaging.version import Version

from ddp_suite.bench.settings import BenchSettings
from ddp_suite.jobs.config.composing import read_arguments
from ddp_suite.jobs.config.resolving import training_config
from ddp_suite.runs.config import flatten
from ddp_suite.training import Trainer
from ddp_suite.verify.steps import VerifySettings

SOURCES = sorted(REPOSITORY.glob("ddp_suite/**/*.py"))
LAYERS = {}
LAYERS["ddp_suite"] = [
    {"errors"},
    {"checking", "runs"},
    {"launch"},
    {"data", "backends"},
    {"models"},
    {"tasks", "probing"},
    {"training", "tracking", "reports"},
    {"callbacks", "bench", "verify"},
    {"jobs"},
    {"cli", "api"},
    {"__main__", "__init__"},
]
LAYERS["ddp_suite.jobs"] = [
    {"failures", "hydra_versions"},
    {"process", "config", "building"},
    {"ranks"},
    {"commands"},
]


def imports_under(package):
    """Each file, with the part of `package` that it belongs to, and each name that it imports."""
    folder = REPOSITORY / package.replace(".", "/")
    for file in folder.rglob("*.py"):
        own = file.relative_to(folder).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((file, own, prefix + alias.name) for alias in node.names)


@pytest.mark.parametrize("package", LAYERS)
def test_imports_point_one_way(package):
    levels = {name: level for level, names in enumerate(LAYERS[package]) for name in names}
    for file, own, name in imports_under(package):
        other = name.removeprefix(f"{package}.").partition(".")[0]
        if name.startswith(f"{package}.") and other != own:
            assert levels[other] < levels[own], f"{file} imports {name}"


def test_no_modules_import_one_another_in_a_circle():
    """Not even for annotations, or inside a function."""
    files = {".".join(file.relative_to(REPOSITORY).with_suffix("").parts): file for file in SOURCES}
    graph = {file: set() for file in SOURCES}
    for file, _, name in imports_under("ddp_suite"):
        candidates = (name, name.rpartition(".")[0], name.rpartition(".")[0] + ".__init__")
        graph[file].update([files[each] for each in candidates if each in files][:1])
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(SOURCES)


def test_a_line_assigns_one_value():
    packed = [
        f"{file}:{node.lineno}"
        for file in SOURCES
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Assign)
        if isinstance(node.targets[0], ast.Tuple) and isinstance(node.value, ast.Tuple)
    ]
    assert packed == []


def test_our_callbacks_use_only_what_the_manual_offers_to_all():
    table = read("docs/python.md").partition("| `trainer.` |")[2].partition("\n\n")[0]
    offered = {
        name for cell in re.findall(r"(?m)^\| (.*?) \|", table) for name in re.findall(r"`(\w+)", cell)
    }
    ours = "".join(file.read_text() for file in REPOSITORY.glob("ddp_suite/callbacks/*.py"))
    assert set(re.findall(r"\btrainer\.(\w+)", ours)) <= offered
    assert {name for name in vars(Trainer) if name[0] != "_"} - offered == {"fit", "end"}


def test_the_manual_shows_every_function_between_the_command_and_the_loop(shell):
    shell.train(*TINY, "trainer.max_steps=1", "+callbacks.notes._target_=kit.NotesItsCallers")
    called = (shell.folder / "callers.txt").read_text().split()
    rows = re.findall(r"(?m)^\| \d+ \| `(?:\w+\.)?(\w+)` \| `([\w/]+)\.py`", read("docs/architecture.md"))
    shown = [f"ddp_suite.{file.replace('/', '.')}:{function}" for function, file in rows]
    assert shown == called[: called.index("ddp_suite.training.trainer:fit") + 1]


def test_only_the_top_sees_hydra():
    users = {own for _, own, name in imports_under("ddp_suite") if name.startswith(("hydra", "omegaconf"))}
    assert users == {"jobs"}
    assert [
        name for _, _, name in imports_under("ddp_suite") if re.match(r"(hydra|omegaconf).*\._", name)
    ] == []


def test_every_key_and_option_is_documented():
    manual = set(re.findall(r"[\w.]+", " ".join(re.findall(r"`([^`\n]+)`", read("docs/configuration.md")))))
    assert {f"bench.{key}" for key in vars(BenchSettings())} <= manual
    assert {f"verify.{key}" for key in vars(VerifySettings())} <= manual
    for file in (REPOSITORY / "conf").rglob("*.yaml"):
        if "hydra" not in file.relative_to(REPOSITORY).parts:
            group = (
                ""
                if file.stem == "config" or "@package _global_" in file.read_text()
                else f"{file.parent.name}."
            )
            keys = {
                key
                for key in flatten(yaml.safe_load(file.read_text()))
                if not re.search("^defaults|^hydra|_target_", key)
            }
            assert {group + key for key in keys} | ({file.stem} - {"config"}) <= manual, file


def test_every_library_that_is_imported_is_declared():
    names = {re.split(r"[^\w-]", need)[0].lower() for need in importlib.metadata.requires("ddp-suite")}
    providers = importlib.metadata.packages_distributions()
    for file in (REPOSITORY / "ddp_suite").rglob("*.py"):
        for module in re.findall(r"(?m)^(?:from|import) (\w+)[\w.]*(?: import | as |$)", file.read_text()):
            if module != "ddp_suite" and module not in sys.stdlib_module_names:
                assert names & {name.lower() for name in providers.get(module, [module])}, (
                    f"{file} imports {module}"
                )


def test_the_floors_that_are_tested_are_the_declared_ones():
    pins = map(Requirement, re.findall(r"(?m)^\w.*", read("constraints-floors.txt")))
    tested = {pin.name: Version(next(iter(pin.specifier)).version) for pin in pins}
    needs = map(Requirement, re.findall(r'"([\w-]+>=[^"]+)"', read("pyproject.toml")))
    declared = {n.name: Version(s.version) for n in needs for s in n.specifier if s.operator == ">="}
    del declared["setuptools"], declared["lightning"], tested["intel-extension-for-pytorch"]
    assert tested == declared


def test_the_manual_names_exactly_the_public_api():
    rows = re.findall(r"(?m)^\| `(ddp_suite[\w.]*)` \| (.*) \|$", read("docs/python.md"))
    documented = {module: sorted(re.findall(r"\w+", names)) for module, names in rows}
    packages = [
        ".".join(file.relative_to(REPOSITORY).parent.parts)
        for file in REPOSITORY.glob("ddp_suite/**/__init__.py")
    ]
    exported = {name: sorted(getattr(importlib.import_module(name), "__all__", ())) for name in packages}
    assert documented == {name: names for name, names in exported.items() if names}


def test_every_override_for_a_scripts_flag_is_accepted():
    cells = re.findall(r"(?m)^\| [`A].*? \| (.*) \|$", read("docs/migrating.md"))
    commands = [text.split() for cell in cells for text in re.findall(r"`(\S+=[^`]+)`", cell)]
    assert len(commands) > 25
    for overrides in commands:
        training_config(read_arguments("train", overrides).overrides)  # Raises on an unknown key or option.


def read(name):
    return (REPOSITORY / name).read_text()


@pytest.mark.parametrize(
    "page",
    sorted(
        str(file.relative_to(REPOSITORY)) for at in ("", "docs/") for file in REPOSITORY.glob(f"{at}*.md")
    ),
)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read(page)):
        file = (REPOSITORY / page).parent / (target or Path(page).name)
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", file.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings], target
