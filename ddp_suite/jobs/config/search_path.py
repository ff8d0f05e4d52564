"""Where Hydra finds configs: the user's first, so that an option in a later release never replaces theirs."""

import functools
import os
from pathlib import Path

from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import DictConfig, OmegaConf

from ddp_suite.errors import UserError
from ddp_suite.jobs.logs import log
from ddp_suite.jobs.start_folder import start_folder
from ddp_suite.launch.placement import is_leader

_PACKAGE = Path(__file__).parents[2]
_HOME = _PACKAGE if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent  # A wheel, or else a checkout.
CONF = _HOME / "conf"
GROUPS = ("backend", "sync", "model", "dataset", "augment", "loss", "optimizer", "scheduler")
_ADDED_FOLDER = "DDP_SUITE_CONFIG_DIR"  # In the environment, which a sweep's other processes inherit.


def add_config_folder(text: str) -> None:
    if not text or not (folder := Path(text).expanduser().absolute()).is_dir():
        raise UserError(f"--config-dir takes a folder that is laid out like conf/, and {text!r} is none.")
    os.environ[_ADDED_FOLDER] = str(folder)


def _users_folders() -> list[Path]:
    places = filter(None, [os.environ.get(_ADDED_FOLDER), start_folder() / "conf"])
    return [folder for folder in map(Path, places) if folder.is_dir() and not folder.samefile(CONF)]


def folders(group: str) -> list[Path]:
    """The first that has an option gives it."""
    users = [folder / group for folder in _users_folders()]
    if group == "experiment":
        return list(dict.fromkeys([*users, start_folder() / "experiments", _HOME / "experiments"]))
    return [*users, CONF / group]


def options(group: str) -> list[str]:
    return sorted({file.stem for folder in folders(group) for file in folder.glob("*.yaml")})


class _FolderSource(ConfigSource):
    def place(self, config_path: str) -> Path | None:
        """Where a config or a group would lie, if this source offers it."""
        raise NotImplementedError

    def file(self, config_path: str) -> Path:
        file = self.place(self._normalize_file_name(config_path))
        assert file is not None
        return file

    def is_group(self, config_path: str) -> bool:
        place = self.place(config_path)
        return config_path == "" or bool(place and place.is_dir())

    def is_config(self, config_path: str) -> bool:
        file = self.place(self._normalize_file_name(config_path))
        return bool(file and file.is_file())

    def available(self) -> bool:
        return Path(self.path).is_dir()

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        place, found = self.place(config_path), list[str]()
        for entry in place.iterdir() if place and place.is_dir() else ():
            if entry.is_dir() or entry.suffix == ".yaml":
                self._list_add_result(found, f"{config_path}/{entry.name}", entry.name, results_filter)
        return sorted(found)


class OptionSource(_FolderSource):
    """A user's `conf/`, without its config.yaml, which may belong to another program."""

    @staticmethod
    def scheme() -> str:
        return "options"

    def place(self, config_path: str) -> Path | None:
        name = config_path.strip("/")
        return None if name == "config.yaml" else Path(self.path, name)

    def load_config(self, config_path: str) -> ConfigResult:
        file = self.file(config_path)
        content = read_yaml(file)
        shipped = CONF / file.relative_to(self.path)
        if shipped.is_file() and read_yaml(shipped) != content:
            _say_once(f"{file} is used in place of ddp-suite's own {file.stem}.")
        header = self._get_header_dict(file.read_text(encoding="utf-8-sig"))
        return ConfigResult(self.provider, self.full_path(), content, header)


class ExperimentSource(_FolderSource):
    """Mounts a folder as the group `experiment`, whose files apply at the top level."""

    @staticmethod
    def scheme() -> str:
        return "experiments"

    def place(self, config_path: str) -> Path | None:
        group, _, name = config_path.strip("/").partition("/")
        return Path(self.path, name) if group == "experiment" else None

    def load_config(self, config_path: str) -> ConfigResult:
        content = read_yaml(self.file(config_path))
        return ConfigResult(self.provider, self.full_path(), content, header={"package": "_global_"})


class SearchPath(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        sources = [f"experiments://{folder}" for folder in folders("experiment") if folder.is_dir()]
        for source in reversed([*sources, *(f"options://{folder}" for folder in _users_folders())]):
            search_path.prepend("ddp-suite", source)


@functools.cache
def _say_once(text: str) -> None:
    if is_leader():
        log.warning("%s", text)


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


def register() -> None:
    for plugin in (OptionSource, ExperimentSource, SearchPath):
        Plugins.instance().register(plugin)
