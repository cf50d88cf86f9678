"""Makes every Python process of one side import the repository's code from that side's copy, and logs what it imports.

side.py installs a copy of this file as `sitecustomize`, with its settings in `side.json` beside it. That reaches the
fork servers, the workers and whatever they start, under any interpreter, so it needs the standard library alone.
Changing `sys.path` would not be enough: an editable install may use a finder of its own.
"""

import json
import os
import sys
import sysconfig
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

OWN, INSTALLED, ORIGINAL = "own", "installed", "original"
"""Where a logged file is: in the side's copy, outside the repository, or in the user's working tree itself."""
NAMESPACE = "namespace"
"""A logged folder of a namespace package, which has no file of its own."""
LIBRARIES = {"site-packages", "dist-packages"}


class OwnCopy:
    """A finder for `sys.meta_path`. `roots` are the copy's folders that may hold the user's packages."""

    def __init__(self, repository: str, copy: str, roots: list[str], log: str) -> None:
        self._repository, self._copy, self._roots, self._log = Path(repository), Path(copy), roots, log
        self._stdlib = sysconfig.get_path("stdlib")
        self._folders: dict[str, str] = {}

    def is_own(self, path: str) -> bool:
        return path.startswith(f"{self._copy}{os.sep}") or path == str(self._copy)

    def moved(self, path: str) -> str:
        """The copy's counterpart of a path in the repository. An environment in there is left alone."""
        if self.is_own(path) or path.startswith(self._stdlib) or not (real := Path(path).resolve()).exists():
            return path
        if not real.is_relative_to(self._repository) or real.is_relative_to(self._copy.parent):
            return path
        name = real.relative_to(self._repository)
        return path if LIBRARIES & set(name.parts) else str(self._copy / name)

    def _all_moved(self, folders: Sequence[str]) -> list[str]:
        for folder in folders:
            if folder not in self._folders:
                self._folders[folder] = self.moved(folder) if isinstance(folder, str) and folder else folder
        return [self._folders[folder] for folder in folders]

    def note(self, kind: str, name: str, path: str) -> None:
        with open(self._log, "a") as log:  # noqa: PTH123
            log.write(json.dumps([kind, name, path]) + "\n")

    def _from_copy(self, spec: ModuleSpec, origin: str) -> ModuleSpec | None:
        """What the copy has in the place of a module that was found in the repository."""
        if Path(origin).is_file():
            folders = spec.submodule_search_locations
            return spec_from_file_location(
                spec.name, origin, submodule_search_locations=folders and self._all_moved(list(folders))
            )
        # A module may have become a package since, or the reverse.
        folder = Path(origin).parents[bool(spec.submodule_search_locations)]
        if found := PathFinder.find_spec(spec.name, [str(folder)]):
            return found
        raise ModuleNotFoundError(f"No module named {spec.name!r}", name=spec.name)

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] in sys.stdlib_module_names:
            return None
        if path is None:
            sys.path[:] = self._all_moved(sys.path)
        else:
            path = self._all_moved(list(path))
        finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        found = (finder.find_spec(name, path, target) for finder in finders if hasattr(finder, "find_spec"))
        spec = next(filter(None, found), None)
        if not (spec and spec.origin and spec.has_location):
            if spec and path is None:
                for folder in self._all_moved(list(spec.submodule_search_locations or ())):
                    self.note(NAMESPACE, name, str(folder))
            return spec
        own = self._roots if path is None else list(filter(self.is_own, path))
        if not own:
            return spec
        if (origin := self.moved(spec.origin)) != spec.origin:
            spec = self._from_copy(spec, origin)
        elif not self.is_own(origin) and (mine := PathFinder.find_spec(name, own)) and mine.origin:
            # The user's package was installed with a plain `pip install .`, or from another checkout.
            spec = mine
        if spec and spec.origin:
            self.note(OWN if self.is_own(spec.origin) else INSTALLED, name, spec.origin)
        return spec


def _watch_loading(finder: OwnCopy) -> None:
    """A file that is loaded by its absolute path passes no finder."""
    get_code = SourceFileLoader.get_code

    def watched(loader: SourceFileLoader, fullname: str) -> Any:
        path, setting = str(loader.path), sys.dont_write_bytecode
        if finder.moved(path) != path:
            finder.note(ORIGINAL, fullname, path)
            sys.dont_write_bytecode = True
        elif finder.is_own(path):
            # Every round imports the copy again, but a linked folder is the user's own.
            sys.dont_write_bytecode = not finder.is_own(os.path.realpath(path))
        try:
            return get_code(loader, fullname)
        finally:
            sys.dont_write_bytecode = setting

    SourceFileLoader.get_code = watched  # type: ignore[method-assign, assignment]


def _install() -> None:
    here = Path(__file__).parent
    # The environment's own sitecustomize, which this one hides.
    if (hidden := PathFinder.find_spec(__name__, [one for one in sys.path if one != str(here)])) and hidden.loader:
        hidden.loader.exec_module(module_from_spec(hidden))
    settings = json.loads((here / "side.json").read_text())
    sys.path += [folder for folder in (*settings["roots"], settings.pop("lent")) if folder not in sys.path]
    sys.meta_path.insert(0, finder := OwnCopy(**settings))
    _watch_loading(finder)


if __name__ == "sitecustomize":
    _install()
