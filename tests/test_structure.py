"""What keeps the package and its manual in order."""

import ast
import re

import pytest
import yaml
from harness import REPOSITORY

from ddp_suite.runs.config import flatten

LAYERS = [
    {"errors"},
    {"runs"},
    {"launch"},
    {"data", "backends"},
    {"models"},
    {"training", "tracking", "reports"},
    {"callbacks"},
    {"jobs"},
    {"cli"},
    {"__main__", "__init__"},
]
LEVELS = {name: level for level, names in enumerate(LAYERS) for name in names}


def test_imports_point_one_way_and_only_the_top_sees_hydra():
    for file in (REPOSITORY / "ddp_suite").rglob("*.py"):
        own = file.relative_to(REPOSITORY).parts[1].removesuffix(".py")
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for package, other, *_ in (f"{prefix}{alias.name}.".split(".") for alias in node.names):
                    if package == "ddp_suite" and other != own:
                        assert LEVELS[other] < LEVELS[own], f"{file} imports {other}"
                    assert package not in ("hydra", "omegaconf") or own in ("jobs", "cli"), file


def test_every_key_and_option_is_documented():
    manual = set(re.findall(r"[\w.]+", " ".join(re.findall(r"`([^`\n]+)`", read("docs/configuration.md")))))
    for file in (REPOSITORY / "conf").rglob("*.yaml"):
        if "hydra" not in file.relative_to(REPOSITORY).parts:
            group = "" if file.stem == "config" else f"{file.parent.name}."
            keys = {
                key
                for key in flatten(yaml.safe_load(file.read_text()))
                if not re.search("^defaults|^hydra|_target_", key)
            }
            assert {group + key for key in keys} | ({file.stem} - {"config"}) <= manual, file


def read(name):
    return (REPOSITORY / name).read_text()


@pytest.mark.parametrize(
    "page", ["README.md", *sorted(f"docs/{file.name}" for file in REPOSITORY.glob("docs/*.md"))]
)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", read(page))
    assert [target for target in targets if not ((REPOSITORY / page).parent / target).exists()] == []
