"""Where Hydra finds configs: ours, and the `conf/` and `experiments/` of the working folder."""

from pathlib import Path

from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import DictConfig, OmegaConf

from ddp_suite.errors import UserError

_PACKAGE = Path(__file__).parents[1]
_HOME = _PACKAGE if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent  # A wheel, or else a checkout.
CONF = _HOME / "conf"
GROUPS = ("backend", "sync", "model", "dataset", "augment", "loss", "optimizer", "scheduler")


def folders(group: str) -> list[Path]:
    if group == "experiment":
        return list(dict.fromkeys([Path.cwd() / "experiments", _HOME / "experiments"]))
    return list(dict.fromkeys([CONF / group, Path.cwd() / "conf" / group]))


def options(group: str) -> list[str]:
    return sorted({file.stem for folder in folders(group) for file in folder.glob("*.yaml")})


class ExperimentSource(ConfigSource):
    """Mounts a folder as the group `experiment`, whose files apply at the top level."""

    @staticmethod
    def scheme() -> str:
        return "experiments"

    def _place(self, config_path: str) -> Path | None:
        group, _, name = config_path.strip("/").partition("/")
        return Path(self.path, name) if group == "experiment" else None

    def load_config(self, config_path: str) -> ConfigResult:
        file = self._place(self._normalize_file_name(config_path))
        assert file is not None
        return ConfigResult(self.provider, self.full_path(), read_yaml(file), header={"package": "_global_"})

    def is_group(self, config_path: str) -> bool:
        place = self._place(config_path)
        return config_path == "" or bool(place and place.is_dir())

    def is_config(self, config_path: str) -> bool:
        file = self._place(self._normalize_file_name(config_path))
        return bool(file and file.is_file())

    def available(self) -> bool:
        return Path(self.path).is_dir()

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        if config_path == "":
            return [] if results_filter == ObjectType.CONFIG else ["experiment"]
        place = self._place(config_path)
        is_wanted = place and results_filter != ObjectType.GROUP
        return sorted(file.stem for file in place.glob("*.yaml")) if place and is_wanted else []


class SearchPath(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        # Appended, so that an unrelated config.yaml cannot replace ours.
        for folder in folders("")[1:]:
            if folder.is_dir():
                search_path.append("user", f"file://{folder}")
        for folder in folders("experiment"):
            if folder.is_dir():
                search_path.append("experiments", f"experiments://{folder}")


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
    for plugin in (ExperimentSource, SearchPath):
        Plugins.instance().register(plugin)
