"""Applies the edited files to a replay, and reports which edits took effect."""

from __future__ import annotations

import ast
import types

from gpumon_hooks.formats import sources
from gpumon_hooks.formats.replay_protocol import EditStatus, SourceEdit
from gpumon_hooks.formats.tape_records import CallSite
from gpumon_replay.bundle.recording import Recording
from gpumon_replay.engine.variation import Invoke, Variation
from gpumon_replay.tools.editing import functions
from gpumon_replay.tools.editing.source import EditedFile, Hunk, Scope
from gpumon_replay.tools.editing.statements import RecordedScope, Replacements


class Edits(Variation):
    def __init__(self, recording: Recording, edited: dict[str, SourceEdit]) -> None:
        """`edited` has the `recorded_text`, the `path` and the `text` of each recorded file that has changed."""
        self._files = {
            file: EditedFile(file, edit["recorded_text"], edit["path"], edit["text"]) for file, edit in edited.items()
        }
        self._changed_files = {file for file in edited if recording.sources[file] == sources.CHANGED}
        self._replacements = Replacements()
        self._scopes: dict[tuple[str, Scope], RecordedScope] = {}
        self._played_sites: dict[Hunk, set[int]] = {}
        self._swapped_scopes: set[tuple[str, Scope]] = set()
        self._site_locations = {
            site_id: location for site_id, site in recording.sites.items() if (location := self._locate_site(site))
        }
        self._recorded_scopes = {(file, scope) for file, scope, _ in self._site_locations.values()}
        # A hunk ends with the last call that any of its statements makes before control leaves it.
        played_sites = [
            call["site"]
            for segments in recording.plan_replay()[:2]
            for segment in segments
            for call in recording.iterate_calls(segment)
        ]
        self._pending_sites = [site for site in reversed(played_sites) if site in self._site_locations]

    def on_unpickled(self, definition: object) -> None:
        if isinstance(definition, types.FunctionType):
            recorded_file = definition.__code__.co_filename
            if recorded_file in self._files and (scope := functions.swap_code(definition, self._files[recorded_file])):
                self._swapped_scopes.add((recorded_file, scope))
            return
        if not isinstance(definition, type):
            return
        methods = [item for item in vars(definition).values() if isinstance(item, types.FunctionType)]
        for file in self._files.values():
            file_methods = [
                method for method in methods if method.__code__.co_filename in (file.old.file, file.new.file)
            ]
            if file_methods:
                functions.add_methods(definition, file, file_methods[0].__globals__)

    def run_call(self, site: CallSite, args: list[object], kwargs: dict[str, object], invoke: Invoke) -> object:
        args = [self._replacements.apply(value) for value in args]
        kwargs = {name: self._replacements.apply(value) for name, value in kwargs.items()}
        if site["id"] not in self._site_locations:
            return invoke(args, kwargs)
        file, scope, statement = self._site_locations[site["id"]]
        while self._pending_sites and self._pending_sites.pop() != site["id"]:
            pass  # Skips a call that was not played.
        if (file, scope) not in self._scopes:
            self._scopes[file, scope] = RecordedScope(self._files[file], scope, self._replacements)
        return self._scopes[file, scope].run_call(
            statement, site, self._is_last_call_of_hunk(site), args, kwargs, invoke
        )

    def get_edit_statuses(self) -> list[EditStatus]:
        statuses: list[EditStatus] = []
        for recorded_file, file in self._files.items():
            for hunk in file.hunks:
                enclosing = [(recorded_file, hunk.scope[:depth]) for depth in range(1, len(hunk.scope) + 1)]
                if recorded_file in self._changed_files:
                    hunk.obstacle = "the file changed during the run, and the bundle lacks the version that ran"
                elif "__init__" in hunk.scope:
                    hunk.obstacle = "the model is not built again, so __init__ does not run"
                elif (recorded_file, hunk.scope) not in self._recorded_scopes:
                    hunk.is_applied = not self._swapped_scopes.isdisjoint(enclosing)
                statuses.append(
                    {"file": file.new.file, "line": hunk.line, "obstacle": None if hunk.is_applied else hunk.obstacle}
                )
        return sorted(statuses, key=lambda edit: (edit["file"], edit["line"]))

    def _is_last_call_of_hunk(self, site: CallSite) -> bool:
        file, scope, statement = self._site_locations[site["id"]]
        hunk = next((hunk for hunk in self._files[file].hunks if statement in hunk.old), None)
        if hunk is None:
            return True
        next_site = next(
            (
                site_id
                for site_id in reversed(self._pending_sites)
                if self._site_locations[site_id][:2] == (file, scope)
            ),
            None,
        )
        played_sites = self._played_sites.setdefault(hunk, set())
        played_sites.add(site["id"])
        # The same call again means the next iteration of a loop.
        if (
            is_last := next_site is None
            or next_site in played_sites
            or self._site_locations[next_site][2] not in hunk.old
        ):
            played_sites.clear()
        return is_last

    def _locate_site(self, site: CallSite) -> tuple[str, Scope, ast.stmt] | None:
        if not site["frames"] or (file := site["frames"][0][0]) not in self._files:
            return None
        line = site["frames"][0][1]
        candidates = [
            (statement.lineno, depth, scope, statement)
            for scope, statements in self._files[file].old.statements.items()
            for statement, depth in statements
            if depth >= 0 and hasattr(statement, "lineno") and statement.lineno <= line <= (statement.end_lineno or 0)
        ]
        return (file, *max(candidates, key=lambda candidate: candidate[:2])[2:]) if candidates else None
