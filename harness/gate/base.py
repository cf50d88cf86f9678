"""Finds the user's repository and the commit to compare with, or gives the command that would fetch it."""

import re
import shlex
from contextlib import suppress
from pathlib import Path

from layerbench.harness.errors import UsageError, nearest
from layerbench.harness.git import GitFailed, git, root_of

USUAL_BRANCHES = ("main", "master")


def find_repository(file: Path | None) -> Path:
    """The current folder's repository, unless the file is in another."""
    roots, failure = [], None
    for folder in (Path.cwd(), *([file.absolute().parent] if file else [])):
        try:
            roots.append(root_of(folder))
        except GitFailed as error:
            failure = failure or error
    if not roots:
        raise UsageError(f"This needs a git repository. Run it inside yours. ({failure})")
    return next((root for root in roots if file and file.resolve().is_relative_to(root)), roots[0])


def commit_named(root: Path, name: str) -> str | None:
    with suppress(GitFailed):
        return git(root, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}")
    return None


def _remote(root: Path) -> str | None:
    remotes = git(root, "remote").split()
    return "origin" if "origin" in remotes else next(iter(remotes), None)


def _find(root: Path, name: str) -> str | None:
    # A clone has a local branch only for the one that it checked out.
    return commit_named(root, name) or commit_named(root, f"{_remote(root)}/{name}")


def default_branch(root: Path) -> str:
    """The remote's default branch, or else whichever of the usual ones exists."""
    with suppress(GitFailed):
        remote = _remote(root)
        return git(root, "symbolic-ref", "--short", f"refs/remotes/{remote}/HEAD").removeprefix(f"{remote}/")
    return next((name for name in USUAL_BRANCHES if _find(root, name)), USUAL_BRANCHES[0])


def _is_shallow(root: Path) -> bool:
    return git(root, "rev-parse", "--is-shallow-repository") == "true"


def _fetch(root: Path, remote: str, name: str) -> list[str]:
    """The command that would bring the commit. A name such as `main~2` needs history too."""
    start = re.split("[~^]", name)[0].removeprefix(f"{remote}/")
    is_hash, has_start = re.fullmatch("[0-9a-f]{7,64}", start), _find(root, start)
    needs_history = has_start or name != re.split("[~^]", name)[0] or (is_hash and len(start) < 40)
    depth = (["--unshallow"] if needs_history else ["--depth=1"]) if _is_shallow(root) else []
    if has_start or (is_hash and len(start) < 40):
        return ["git", "fetch", *depth, remote]
    return ["git", "fetch", *depth, remote, start if is_hash else f"{start}:refs/remotes/{remote}/{start}"]


def resolve_base(root: Path, name: str) -> str:
    """The commit's hash. Raises UsageError with the command that fixes a missing one."""
    if found := _find(root, name):
        return found
    remote = _remote(root)
    refs = git(root, "for-each-ref", "--format=%(refname:short)").split()
    if not refs and not commit_named(root, "HEAD"):
        raise UsageError(f"{root} has no commit to compare with. Make one: git add . && git commit")
    known = {ref.removeprefix(f"{remote}/") for ref in refs}
    other = next((one for one in USUAL_BRANCHES if one in known and name in USUAL_BRANCHES), None)
    advice = f"Did you mean --base {guess}?" if (guess := other or nearest(name, known)) and name.isidentifier() else ""
    if remote:
        what = "this shallow clone" if _is_shallow(root) else str(root)
        fetch = f"{advice} If not, fetch it" if advice else "Fetch it"
        raise UsageError(f"{name} is not a commit of {what}. {fetch}: {shlex.join(_fetch(root, remote, name))}")
    raise UsageError(f"{name} is not a commit of {root}. {advice or 'Give --base one from: git log --oneline --all'}")


def commits_ahead(root: Path, commit: str) -> int:
    """How many commits the base has that HEAD does not. A shallow clone cannot tell, and gives 0."""
    if _is_shallow(root) or not commit_named(root, "HEAD"):
        return 0
    return int(git(root, "rev-list", "--count", f"HEAD..{commit}"))
