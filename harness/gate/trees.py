"""Copies a commit, or the working tree, out of the user's repository. The repository itself is only read.

Both sides run from copies, so what they write stays out of the user's tree, and an edit made meanwhile changes neither.
"""

import filecmp
import math
import os
import re
import shlex
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from layerbench.harness.errors import UsageError
from layerbench.harness.gate.base import commit_named
from layerbench.harness.git import git, git_list, status

LARGE_FILE_BYTES = 8 << 20
LARGE_FOLDER_FILES = 1000
ROOM_BYTES = 256 << 20
"""Data and weights are linked instead of copied: a large file or folder, and all that is beyond this much."""
LEFT_OUT = ("__pycache__", ".git")
SUBMODULE = "160000"
COMPILED_SOURCES = (".c", ".cc", ".cpp", ".cxx", ".cu", ".h", ".hpp", ".cuh", ".pyx", ".pxd", ".rs", ".f90")
WORKLOAD = re.compile(rb"^@(\w+\.)?workload\b", re.MULTILINE)
ALIKE = 0.5
"""Files with this much `likeness` could be two versions of one."""


def _files(folder: Path) -> Iterator[Path]:
    """Every file and link below the folder. Links are not followed."""
    for path in folder.iterdir() if os.access(folder, os.R_OK | os.X_OK) else ():
        if path.name not in LEFT_OUT:
            yield from _files(path) if path.is_dir() and not path.is_symlink() else [path]


def _is_large(path: Path) -> bool:
    if path.is_symlink():
        return False
    if path.is_dir():
        return len(list(islice(_files(path), LARGE_FOLDER_FILES + 1))) > LARGE_FOLDER_FILES
    return path.is_file() and path.stat().st_size > LARGE_FILE_BYTES


def likeness(first: Path, second: Path, of_longer: bool = False) -> float:
    """The share of the shorter file's lines, or of the longer's, that the other has too."""
    with suppress(OSError, ZeroDivisionError):
        one, other = ({line for line in path.read_bytes().splitlines() if line.strip()} for path in (first, second))
        return len(one & other) / (max if of_longer else min)(len(one), len(other))
    return 0.0


@dataclass
class Tree:
    """A copy, at `path`, of the repository at `root`. `commit` is None for the working tree.

    With `builds`, a command will write into the copy. Nothing that leads back to the user's files is then put there
    until `share` is called. `shared` names the ignored files that it brought, and `borrowed` those of `borrow`.
    """

    root: Path
    path: Path
    commit: str | None
    builds: bool = False
    shared: set[str] = field(default_factory=set)
    borrowed: set[str] = field(default_factory=set)
    _later: list[Path] = field(default_factory=list)
    _ignored: list[Path] = field(default_factory=list)
    _room: float = ROOM_BYTES

    def __post_init__(self) -> None:
        self.path.mkdir(parents=True)
        if self.commit:
            self._check_out(self.root, self.commit)
        else:
            self._copy_working_tree(self.root)

    def own(self, path: str | Path) -> Path:
        """The copy's counterpart of a path in the repository. Any other path stays where it is."""
        real = Path(path).resolve()
        return self.path / real.relative_to(self.root) if real.is_relative_to(self.root) else real

    def _target(self, source: Path) -> Path:
        return self.path / source.relative_to(self.root)

    def _redirect(self, link: Path) -> None:
        """Mend a copied link. One that is absolute, or leaves the repository, would lead to the wrong place."""
        text = link.readlink()
        end = Path(os.path.normpath(self.root / link.parent.relative_to(self.path) / text))
        if text.is_absolute() or not end.is_relative_to(self.root):
            link.unlink()
            link.symlink_to(self._target(end) if end.is_relative_to(self.root) else end)

    def _bring(self, source: Path, may_link: bool = True) -> Iterator[str]:
        """Add a file or folder of the working tree, but replace nothing. Yields the names of what it added."""
        target = self._target(source)
        is_folder = source.is_dir() and not source.is_symlink()
        # Writing below a link would write into the user's tree.
        blocked = any(above.is_symlink() or above.is_file() for above in self._above(target))
        if source.name in LEFT_OUT or blocked or not os.path.lexists(source):
            return
        readable = source.is_symlink() or os.access(source, os.R_OK)
        exists = os.path.lexists(target)
        if is_folder and readable and (exists or not (may_link and _is_large(source))):
            for child in source.iterdir():
                yield from self._bring(child, may_link)
            return
        if exists:
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        size = source.lstat().st_size
        if source.is_symlink():
            target.symlink_to(source.readlink())
            self._redirect(target)
        elif readable and source.is_file() and (size <= self._limit(source, may_link)):
            self._room -= size
            shutil.copy2(source, target)
        elif self.builds:
            self._later.append(source)
        else:
            target.symlink_to(source)
        yield str(source.relative_to(self.root))

    def _above(self, target: Path) -> list[Path]:
        return [self.path / folder for folder in target.relative_to(self.path).parents[:-1]]

    def _limit(self, source: Path, may_link: bool) -> float:
        return min(LARGE_FILE_BYTES, self._room) if may_link and source.suffix != ".py" else math.inf

    def _untracked(self, repository: Path) -> list[Path]:
        """What git does not track. Ignored files and clones of other repositories are set aside for `share`."""
        letters = status(repository, "--ignored", "--untracked-files=normal", "--ignore-submodules=all")
        paths = {repository / name: code for name, code in letters.items() if code in ("??", "!!")}
        others = [path for path, code in paths.items() if code == "!!" or os.path.lexists(path / ".git")]
        self._ignored += others
        return sorted(paths.keys() - others)

    def _copy_working_tree(self, repository: Path) -> None:
        for entry in git_list(repository, "ls-files", "--stage"):
            source = repository / entry.partition("\t")[2]
            if not entry.startswith(SUBMODULE):
                list(self._bring(source, may_link=not self.builds))
            elif (source / ".git").exists():
                self._copy_working_tree(source)
        untracked = self._untracked(repository)
        # An untracked folder may hold ignored files, which must not be there for a build.
        ignored, mixed = set(self._ignored), {folder for path in self._ignored for folder in path.parents}
        while untracked:
            if (source := untracked.pop()) in mixed:
                untracked += source.iterdir()
            elif source not in ignored:
                list(self._bring(source))

    def _check_out(self, repository: Path, commit: str) -> None:
        """Through an index of our own, so that filters such as LFS's apply as in any checkout."""
        target, index = self._target(repository), self.path.parents[1] / "index"
        entries = {
            name: about.split()
            for about, _, name in (entry.partition("\t") for entry in git_list(repository, "ls-tree", "-r", commit))
        }
        submodules = {name: about[2] for name, about in entries.items() if about[0] == SUBMODULE}
        changed = set(git_list(repository, "diff-index", "--name-only", "--ignore-submodules", commit, "--"))
        files = entries.keys() - submodules.keys()
        large = set() if self.builds else {name for name in files - changed if _is_large(repository / name)}
        git(repository, "read-tree", commit, index=index)
        names = "".join(f"{name}\0" for name in files - large)
        git(repository, "checkout-index", f"--prefix={target}/", "-z", "--stdin", stdin=names, index=index)
        index.unlink(missing_ok=True)
        for name in files - large:
            if (link := target / name).is_symlink():
                self._redirect(link)
        for name in large:
            list(self._bring(repository / name))
        self._untracked(repository)
        for name, pinned in submodules.items():
            if not (repository / name / ".git").exists():
                continue
            if not commit_named(repository / name, pinned):
                fetch = shlex.join(["git", "-C", str(repository / name), "fetch", "origin", pinned])
                raise UsageError(f"{commit[:8]} needs another commit of the submodule {name}. Fetch it: {fetch}")
            self._check_out(repository / name, pinned)

    def before_renaming(self, file: Path) -> Path | None:
        """Where the commit has this file of workloads, if it has been renamed or moved since.

        git would find only a renaming that is staged.
        """
        if not self.commit or file.suffix != ".py" or self.own(file).exists():
            return None
        gone = git_list(self.root, "diff-index", "--name-only", "--diff-filter=D", self.commit, "--")
        scripts = [path for name in gone if (path := self.path / name).suffix == ".py" and path.is_file()]
        found = {path: likeness(path, file) for path in scripts if WORKLOAD.search(path.read_bytes())}
        best = max(found, key=found.__getitem__, default=None)
        return self.root / best.relative_to(self.path) if best and found[best] >= ALIKE else None

    def borrow(self, folder: Path) -> None:
        """Add, from the working tree, the benchmark files in this folder that the commit does not have.

        If the commit has the folder, its packages are left alone, since they are the code that is being measured.
        """
        if not self._target(folder).exists():
            self.borrowed.update(self._bring(folder))
            return
        ignored = set(self._ignored)
        for child in sorted(folder.iterdir()):
            inside = islice(_files(child), LARGE_FOLDER_FILES) if child.is_dir() else ()
            is_code = any(path.suffix in (".py", *COMPILED_SOURCES) for path in inside)
            if child not in ignored and not is_code:
                self.borrowed.update(self._bring(child))

    def share(self) -> None:
        """Add the files that git ignores, such as data and generated code, wherever a build has not made its own."""
        self.builds = False
        for source in self._later:
            list(self._bring(source))
        for source in self._ignored:
            self.shared.update(self._bring(source))


def changed_files(before: Tree, after: Tree) -> set[str]:
    """The names of the files that are not the same in both copies."""
    names = [{str(path.relative_to(tree.path)) for path in _files(tree.path)} for tree in (before, after)]

    def differs(name: str) -> bool:
        first, second = before.path / name, after.path / name
        return (
            first.is_file() and second.is_file() and not (first.samefile(second) or filecmp.cmp(first, second, False))
        )

    return (names[0] ^ names[1]) | set(filter(differs, names[0] & names[1]))
