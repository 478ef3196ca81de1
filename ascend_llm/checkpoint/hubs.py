"""Downloads through the hubs' own clients, into their usual caches."""

import contextlib
import glob
import importlib.util
import logging
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path

from rich import filesize
from rich.progress import DownloadColumn, TransferSpeedColumn

from ascend_llm.errors import CheckpointError
from ascend_llm.util.progress import progress_bar

logger = logging.getLogger(__name__)

MODELSCOPE_SWITCHES = ("ASCEND_LLM_USE_MODELSCOPE", "VLLM_USE_MODELSCOPE")


class Repository(ABC):
    """A model on a hub. Files that it does not have are passed over."""

    hub: str
    advice: str
    has_folder_for_each_commit = True  # if not, an interrupted download may have left another commit's files

    def __init__(self, name: str, revision: str | None) -> None:
        self.name, self.revision = name, revision
        self.offline_reason: str | None = None  # why the cache had to serve

    def open(self, file_names: Sequence[str]) -> Path:
        """Brings these small files up to date and returns their folder. The cache serves if the hub fails."""
        try:
            return self._update(file_names)
        except Exception as error:  # the clients' errors and their HTTP libraries' share no base class
            self.offline_reason = _reason(error)
            try:
                folder = self._download(file_names, offline=True)
                if (folder / "config.json").exists():
                    return folder
            except Exception as cache_error:
                if partial := getattr(cache_error, "snapshot_path", None):  # Hugging Face knows what it lacks
                    raise self._incomplete(partial, "its configuration or tokenizer") from cache_error
            raise self._failure(f"{self.name} is not a folder here, and fetching it", error) from error

    def fetch(self, folder: Path, file_names: Sequence[str]) -> None:
        """Adds those that are missing to the folder that `open` returned, with a progress bar."""
        missing = [name for name in file_names if not os.path.exists(folder / name)]
        if not missing:
            return
        if self.offline_reason:
            raise self._incomplete(folder, missing[0] + f" and {len(missing) - 1} more" * (len(missing) > 1))
        try:
            self._add(missing if self.has_folder_for_each_commit else file_names)
        except Exception as error:
            raise self._failure(f"{folder / missing[0]} is missing, and fetching it", error) from error

    def _update(self, patterns: Sequence[str]) -> Path:
        return self._download(patterns)

    def _add(self, file_names: Sequence[str]) -> None:
        self._download([glob.escape(name) for name in file_names])

    @abstractmethod
    def _download(self, patterns: Sequence[str], *, offline: bool = False) -> Path: ...

    def _failure(self, action: str, error: Exception) -> CheckpointError:
        return CheckpointError(f"{action} from {self.hub} failed: {_reason(error)}. {self.advice}")

    def _incomplete(self, folder: Path, lacking: str) -> CheckpointError:
        return CheckpointError(
            f"The cached copy of {self.name} is incomplete: {folder} lacks {lacking}. Run again where "
            f"{self.hub} answers, to finish the download. This run was offline ({self.offline_reason})."
        )


def _reason(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


class HuggingFaceRepository(Repository):
    hub = "the Hugging Face Hub"
    advice = (
        "Check the name, the network (HF_ENDPOINT names a mirror) and, for a gated model, `hf auth login`. "
        f"For ModelScope, set {MODELSCOPE_SWITCHES[0]}=1."
    )

    def __init__(self, name: str, revision: str | None) -> None:
        super().__init__(name, revision)
        self._sizes: dict[str, int] = {}
        self._on_bytes: Callable[[float, float | None], None] = lambda count, begun: None

    def _update(self, patterns: Sequence[str]) -> Path:
        from huggingface_hub import HfApi, constants

        # A download has no time limit, so behind a firewall that drops packets it would hang a warm start.
        info = HfApi().model_info(
            self.name, revision=self.revision, timeout=constants.HF_HUB_ETAG_TIMEOUT, files_metadata=True
        )
        self._sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
        return self._download(patterns)

    def _add(self, file_names: Sequence[str]) -> None:
        from huggingface_hub.utils.tqdm import are_progress_bars_disabled

        if not self._sizes.keys() & set(file_names):
            return
        total = sum(self._sizes.get(name, 0) for name in file_names)
        logger.info("Downloading %s of %s.", filesize.decimal(total) if total else "files", self.name)
        with progress_bar(
            DownloadColumn(), TransferSpeedColumn(), shown=not are_progress_bars_disabled()
        ) as bar:
            task = bar.add_task("Downloading", total=total or None)

            def show(count: float, begun: float | None) -> None:
                if count >= bar.tasks[0].completed:  # the client counts bytes received and bytes written
                    bar.update(task, completed=count, total=total or begun)  # some mirrors give no sizes

            self._on_bytes = show
            super()._add(file_names)

    def _download(self, patterns: Sequence[str], *, offline: bool = False) -> Path:
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils.tqdm import tqdm

        on_bytes = self._on_bytes

        class Counter(tqdm):
            """In place of the client's three bars, whose totals leave out the files not yet begun."""

            def __init__(self, *args: object, **kwargs: object) -> None:
                super().__init__(*args, **{**kwargs, "disable": True})
                self.counts_bytes = kwargs.get("unit") == "B"

            def update(self, n: float | None = 1) -> None:
                self.n += n or 0
                if self.counts_bytes:
                    on_bytes(self.n, self.total)

        folder = Path(
            snapshot_download(
                self.name,
                revision=self.revision,
                allow_patterns=list(patterns),
                local_files_only=offline,
                tqdm_class=Counter,
            )
        )
        self.revision = folder.name  # the commit, so that later files belong to the same one
        return folder


class ModelScopeRepository(Repository):
    hub = "ModelScope"
    advice = "Check the name, the network and, for a private model, `modelscope login`."
    has_folder_for_each_commit = False

    def __init__(self, name: str, revision: str | None) -> None:
        super().__init__(name, revision)
        self._pin: dict[str, str] = {}

    def _update(self, patterns: Sequence[str]) -> Path:
        # The client names its folder after the revision. The branch's is kept: it is the one found offline,
        # and a folder for each commit would hold all the weights again.
        self._pin, folder = {}, self._download(patterns)
        try:
            self._pin = {"revision": self._commit(), "local_dir": str(folder)}
            return self._download(patterns)
        except Exception as error:  # as with modelscope before 1.38, which takes only branches and tags
            logger.info("%s is fetched without a fixed commit: %s.", self.name, _reason(error))
            self._pin = {}
            return folder

    def _commit(self) -> str:
        """The client does not give a branch's commit, but it gives each file's last one."""
        hub_api = importlib.import_module("modelscope_hub").HubApi
        client = hub_api(endpoint=hub_api().resolve_endpoint_for_read(self.name, repo_type="model")).legacy
        files = client.list_repo_files(self.name, "model", revision=self.revision or "master")
        commit: str = max(files, key=lambda file: file["CommittedDate"])["Revision"]
        if client.list_repo_files(self.name, "model", revision=commit) != files:
            raise ValueError(f"its newest files, of commit {commit}, are not its latest state")
        return commit

    def _download(self, patterns: Sequence[str], *, offline: bool = False) -> Path:
        download = importlib.import_module("modelscope").snapshot_download
        where = {"revision": self.revision, **self._pin}
        with contextlib.redirect_stdout(sys.stderr):  # the client prints its notes among our output
            return Path(download(self.name, allow_patterns=list(patterns), local_files_only=offline, **where))


def repository(name: str, revision: str | None) -> Repository:
    switch = next((key for key in MODELSCOPE_SWITCHES if key in os.environ), None)
    if switch is None or os.environ[switch].lower() not in ("1", "true", "yes", "on"):
        return HuggingFaceRepository(name, revision)
    if importlib.util.find_spec("modelscope") is None:
        raise CheckpointError(
            f"{name} is not a folder here, and {switch} asks for ModelScope, whose client is not installed. "
            "Run `pip install modelscope`."
        )
    return ModelScopeRepository(name, revision)
