"""Where Hydra finds configs: the user's first, so that an option in a later release never replaces theirs."""

import copy
import re
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.global_hydra import GlobalHydra
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import DictConfig, OmegaConf

from ddp_suite.errors import UserError
from ddp_suite.jobs.config.arguments import parse, text_of
from ddp_suite.jobs.hydra_versions import FOR_INITIALIZE

_PACKAGE = Path(__file__).parents[2]
_HOME = _PACKAGE if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent  # A wheel, or else a checkout.
CONF = _HOME / "conf"
_OPTIONS = "options"
_RECIPES = "recipes"


def _folders(added: Sequence[Path]) -> list[tuple[str, Path]]:
    """With what each holds. The first that has an option gives it, and `CONF` comes after them all."""
    users = [
        (_OPTIONS, folder) for folder in (*added, Path.cwd() / "conf") if folder.resolve() != CONF.resolve()
    ]
    found = [*users, (_RECIPES, Path.cwd() / "experiments"), (_RECIPES, _HOME / "experiments")]
    return [(kind, folder) for kind, folder in dict.fromkeys(found) if folder.is_dir()]


def _place(kind: str, folder: str | Path, config_path: str) -> Path | None:
    """Where a config or a group would lie. A user's config.yaml may belong to another program."""
    group, _, name = (path := config_path.strip("/")).partition("/")
    if kind == _RECIPES:
        return Path(folder, name) if group == "experiment" else None
    return None if path == "config.yaml" else Path(folder, path)


def options(group: str) -> list[str]:
    places = (_place(kind, folder, group) for kind, folder in [*_folders([]), (_OPTIONS, CONF)])
    return sorted({file.stem for place in places if place for file in place.glob("*.yaml")})


def hydra_runtime(hydra_node: Any) -> Any:
    """As Hydra wrote it down. Its paths are plain text, even if a folder's name holds `${`."""
    return OmegaConf.to_container(hydra_node.runtime, resolve=False)


def job_overrides(hydra_node: Any) -> list[Override]:
    """As they were typed. Reading them one by one would resolve them, secrets and all."""
    overrides: Any = OmegaConf.to_container(hydra_node.overrides.task, resolve=False)
    return list(map(parse, overrides))


def find_configs(hydra_node: Any, name: str) -> list[Path]:
    """Every file of this name on a composed config's search path. Hydra reads the first."""
    sources = hydra_runtime(hydra_node)["config_sources"]
    places = (_place(source["provider"], source["path"], name) for source in sources)
    return [place for place in places if place and place.is_absolute() and place.is_file()]


class FolderSource(ConfigSource):
    """Unlike Hydra's own, it explains an unreadable file, and applies a recipe at the top level."""

    @staticmethod
    def scheme() -> str:
        return "folder"

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        place = _place(self.provider, self.path, config_path)
        return config_path == "" or bool(place and place.is_dir())

    def is_config(self, config_path: str) -> bool:
        file = _place(self.provider, self.path, f"{config_path.removesuffix('.yaml')}.yaml")
        return bool(file and file.is_file())

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        place = _place(self.provider, self.path, config_path)
        groups = [entry.name for entry in place.glob("[!._]*") if entry.is_dir()] if place else ["experiment"]
        configs = [file.stem for file in place.glob("*.yaml")] if place else []
        return {ObjectType.GROUP: groups, ObjectType.CONFIG: configs}.get(results_filter, groups + configs)  # type: ignore[arg-type]

    def load_config(self, config_path: str) -> ConfigResult:
        file = _place(self.provider, self.path, f"{config_path.removesuffix('.yaml')}.yaml")
        assert file
        content = read_yaml(file)
        is_recipe = config_path.lstrip("/").startswith("experiment/")
        package = "_global_" if is_recipe else _package(file)
        return ConfigResult(self.provider, self.full_path(), content, {"package": package})


def _package(file: Path) -> str | None:
    """From the `# @package NAME` among the comments that it begins with."""
    found = re.match(
        r"(?:[ \t]*(?:#.*)?\n)*?[ \t]*#[ \t]*@package[ \t]+(\S+)", file.read_text(encoding="utf-8-sig")
    )
    return found[1] if found else None


def mount(added: Sequence[Path] = ()) -> None:
    """The working folder's conf/ and experiments/, behind the folders that the command line has added."""
    folders = _folders(added)

    class SearchPath(SearchPathPlugin):
        def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
            for kind, folder in reversed(folders):
                search_path.prepend(kind, f"folder://{folder}")

    for plugin in (FolderSource, SearchPath):
        Plugins.instance().register(plugin)


def compose(overrides: Sequence[Override], name: str = "config") -> DictConfig:
    """With the `hydra` node. Swept keys are left at their defaults."""
    single = [text_of(override) for override in overrides if not override.is_sweep_override()]
    is_running = GlobalHydra.instance().is_initialized()
    with nullcontext() if is_running else hydra.initialize_config_dir(str(CONF), **FOR_INITIALIZE):
        return hydra.compose(name, single, return_hydra_config=True)


def read_yaml(file: Path) -> DictConfig:
    try:
        content = OmegaConf.create(file.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise UserError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except Exception as error:  # YAML's errors, and OmegaConf's about what the YAML holds.
        raise UserError(f"Cannot read {file}: {error}") from error
    if not isinstance(content, DictConfig):
        raise UserError(f"{file} must hold keys and values, not a list.")
    return content


def shipped(name: str) -> dict[str, Any]:
    """One of our own files, whatever the user's `conf/` holds."""
    return copy.deepcopy(_shipped(name))


@cache
def _shipped(name: str) -> dict[str, Any]:
    content: Any = OmegaConf.to_container(read_yaml(CONF / f"{name}.yaml"))
    return {key: value for key, value in content.items() if key not in ("defaults", "hydra")}
