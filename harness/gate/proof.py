"""Checks, from the import hook's logs, that each side ran its own code. A gate that could not fail is refused."""

import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from layerbench.harness.errors import UsageError
from layerbench.harness.gate.import_hook import INSTALLED, NAMESPACE, ORIGINAL, OWN
from layerbench.harness.gate.side import Side
from layerbench.harness.gate.trees import ALIKE, COMPILED_SOURCES, Tree, likeness
from layerbench.harness.records.provenance import file_hash

MAX_NAMED = 4
DOCS = (".md", ".rst")
REBUILD = 'Give the command that builds it, as in --build "python setup.py build_ext --inplace".'


@dataclass(frozen=True)
class Imports:
    """What one side imported: its `own` files by their names in the repository, and the others by module.

    `namespaces` are the folders of its namespace packages, in the copy or outside it.
    """

    side: Side
    own: set[str]
    installed: dict[str, Path]
    original: dict[str, Path]
    namespaces: set[Path]

    @classmethod
    def of(cls, side: Side) -> "Imports":
        lines = set(side.import_log.read_text().splitlines()) if side.import_log.exists() else set()
        found: dict[str, dict[str, Path]] = {OWN: {}, INSTALLED: {}, ORIGINAL: {}}
        namespaces = set()
        for kind, name, path in map(json.loads, sorted(lines)):
            if kind == NAMESPACE:
                namespaces.add(Path(path))
            else:
                found[kind][name] = Path(path)
        paths = list(found[OWN].values())
        if side.benchmarks.path:
            paths.append(side.tree.own(side.benchmarks.path))
        inside = [path for path in paths if path.is_relative_to(side.tree.path)]
        # A link within the repository, such as one to a package, leads to the name that git knows.
        real = [path.resolve() if path.resolve().is_relative_to(side.tree.path) else path for path in inside]
        own = {str(path.relative_to(side.tree.path)) for path in real}
        return cls(side, own, found[INSTALLED], found[ORIGINAL], namespaces)

    def among(self, names: Collection[str]) -> list[str]:
        """Those of its own files that have one of these names, or lie in a folder that does."""
        return sorted(name for name in self.own if any(str(one) in names for one in (name, *Path(name).parents)))

    def hashes(self) -> dict[str, str | None]:
        return {name: file_hash(self.side.tree.path / name) for name in sorted(self.own)}


def _some(names: Collection[str]) -> str:
    more = f" and {len(names) - MAX_NAMED:,} more" * (len(names) > MAX_NAMED)
    return ", ".join(sorted(names)[:MAX_NAMED]) + more


def _installed_twins(imports: Imports, changed: Collection[str]) -> Iterator[tuple[str, Path]]:
    """Each changed file, of code or data, of which the side imported an installed copy, with that copy."""
    tree = imports.side.tree.path
    modules = [path for module, path in imports.installed.items() if "." not in module]
    places = [path.parent if path.stem == "__init__" else path for path in modules]
    places += sorted(folder for folder in imports.namespaces if not folder.is_relative_to(tree))
    for name in sorted(name for name in changed if not name.endswith(DOCS) and name not in imports.own):
        parts = Path(name).parts
        for index, place in ((i, place) for place in places for i, part in enumerate(parts) if part == place.name):
            twin, above = place.joinpath(*parts[index + 1 :]), tree.joinpath(*parts[:index])
            is_other = (above / "__init__.py").exists() or above / place.name in imports.namespaces
            if not is_other and twin.is_file() and likeness(tree / name, twin) >= ALIKE:
                yield name, twin


def _refuse_moved_code(base: Imports, work: Tree, changed: Collection[str]) -> None:
    """A module that was moved or renamed is borrowed with new benchmarks, and a change to it would be missed."""
    tree, benchmarks = base.side.tree, base.side.benchmarks.path
    gone = sorted(name for name in changed if name.endswith(".py") and not (work.path / name).exists())
    for name in base.among(tree.borrowed):
        for old in gone:
            first, second = tree.path / old, tree.path / name
            # Under another name, a short file would be like any that has the same imports.
            is_alike = likeness(first, second, of_longer=first.name != second.name) >= ALIKE
            is_changed = is_alike and first.read_bytes() != second.read_bytes()
            if is_changed and not (benchmarks and second == tree.own(benchmarks)):
                raise UsageError(
                    f"{old} has moved to {name} and changed, but both sides would run the new file. "
                    "Commit the move by itself, and give that commit as --base."
                )


def _shared_binaries(imports: Imports) -> list[str]:
    """The user's extension modules that were not built from this side's source."""
    of_own_packages = [str(path) for name, path in imports.installed.items() if "." in name]
    return [name for name in (*imports.among(imports.side.tree.shared), *of_own_packages) if name.endswith(".so")]


def refuse_shared_code(imports: Imports, changed: Collection[str]) -> None:
    """Raises UsageError if the side ran a file that is not its own, in the place of one of the `changed` ones."""
    for path in imports.original.values():
        raise UsageError(
            f"{imports.side.name} loaded {path} by its absolute path, so both sides would run the same file. "
            "Import it, or make the path relative to __file__."
        )
    for name, twin in _installed_twins(imports, changed):
        raise UsageError(
            f"{name} has changed, but {imports.side.name} imported {twin}, so both sides would run the same file. "
            "Install the package from this working tree with pip install -e, or put its parent folder on PYTHONPATH."
        )
    sources = [name for name in changed if name.endswith(COMPILED_SOURCES)]
    if sources and (binaries := _shared_binaries(imports)):
        raise UsageError(f"{_some(sources)} changed, but both sides would run the same {binaries[0]}. {REBUILD}")


def prove(sides: Sequence[Side], changed: Collection[str]) -> list[str]:
    """Sentences on what the sides imported. Raises UsageError if they ran the same files where their own differ."""
    before, after = both = list(map(Imports.of, sides))
    for imports in both:
        refuse_shared_code(imports, changed)
    tree, asked = after.side.tree, after.side.benchmarks
    _refuse_moved_code(before, tree, changed)
    configs = [folder for folder in map(tree.own, asked.config_dirs) if folder.is_relative_to(tree.path)]
    if not (before.own or after.own or configs or sides[0].python != sides[1].python or sides[1].error):
        raise UsageError(
            f"Both sides ran the same files: the benchmarks use nothing in {tree.root}. "
            "Name your own file of workloads or implementation, or give --base-python to compare two environments."
        )
    used = before.own | after.own
    differing = [name for name in used if name in changed or not (before.side.tree.path / name).exists()]
    remarks = []
    if used:
        which = f"Changed: {_some(differing)}." if differing else "None of them has changed."
        remarks.append(f"Each side imported its own copy of {len(used):,} of the repository's files. {which}")
    lent = before.side.tree.borrowed
    new_configs = [name for name in lent if any(map((tree.path / name).is_relative_to, configs))]
    if borrowed := before.among(lent) or new_configs:
        remarks.append(f"New since {before.side.name}, and so taken from the working tree for both: {_some(borrowed)}.")
    if ignored := after.among(tree.shared):
        remarks.append(f"Ignored by git, and so the same on both sides: {_some(ignored)}.")
    libraries = [name for name in tree.shared if name.endswith(".so")]
    if libraries and any(name.endswith(COMPILED_SOURCES) for name in changed):
        remarks.append(f"Compiled sources have changed, but both sides have the same {_some(libraries)}. {REBUILD}")
    return remarks


def evidence(sides: Sequence[Side]) -> dict[str, dict[str, str | None]]:
    """For `before` and `after`, the SHA-256 of each file that the side imported from its copy."""
    return {name: Imports.of(side).hashes() for name, side in zip(("before", "after"), sides, strict=True)}
