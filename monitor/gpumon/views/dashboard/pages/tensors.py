"""The module tree with its heat map, and one layer's history."""

from __future__ import annotations

import weakref
from typing import ClassVar

from gpumon.state.layers import ModelHistory
from gpumon.views.content import layers
from gpumon.views.content.blocks import Table
from gpumon.views.content.layer_index import ROLES, LayerIndex, ModuleNode
from gpumon.views.dashboard.keys import KeyBinding, bind_horizontal_keys, bind_key, bind_search_key
from gpumon.views.dashboard.pages.page import TABLE_OVERHEAD, ListPage, PageHost, render_chart_row, render_panel
from gpumon.views.drawing import boxes
from gpumon.views.styled import BOLD, DIM, Line, make_line, make_span

_READINGS_HEIGHT, _TALL_LAYOUT_HEIGHT = 6, 27


class TensorsPage(ListPage):
    title = "Tensors"
    KEYS: ClassVar[list[KeyBinding]] = [
        bind_horizontal_keys("Map activations, gradients or weights", "heat map"),
        bind_key("Enter", ("toggle_fold",), "Fold or unfold the module", "fold"),
        bind_key("s", ("toggle_order",), "Worst first, or in the model's order", "order"),
        bind_key("m", ("cycle_model",), "Another model or rank", "model"),
        bind_search_key("the modules by name or class"),
    ]

    def __init__(self, controller: PageHost) -> None:
        super().__init__(controller)
        # The keys are weak, so that a model's LayerIndex is freed when the run state drops the model.
        self._indexes: weakref.WeakKeyDictionary[ModelHistory, LayerIndex] = weakref.WeakKeyDictionary()
        self._model_index = 0
        # Until the user selects a role, the heat map shows the role with the most severe values.
        self._role, self._is_role_selected = ROLES[0], False
        self._is_worst_first = True
        self._folded_modules: set[str] = set()
        self._rows: list[layers.Row] | None = None
        self._rows_root: ModuleNode | None = None
        self._selected_row: layers.Row | None = None

    def move_horizontally(self, offset: int) -> None:
        self._role, self._is_role_selected = ROLES[(ROLES.index(self._role) + offset) % len(ROLES)], True

    def cycle_model(self) -> None:
        self._model_index += 1
        if len(layers.list_models(self.source)) < 2:
            self.controller.show_notice("there is no other model")

    def toggle_order(self) -> None:
        self._is_worst_first, self._rows = not self._is_worst_first, None

    def toggle_fold(self) -> None:
        if self._selected_row is not None and self._selected_row.module.children:
            self._folded_modules ^= {self._selected_row.module.name}
            self._rows = None

    def set_query(self, query: str) -> None:
        self.query, self._rows = query, None

    def draw(self, width: int, height: int) -> list[Line]:
        if not (subjects := layers.list_models(self.source)):
            return boxes.render_message("modules", layers.describe_missing_samples(self.source), width, height)
        subject = subjects[self._model_index % len(subjects)]
        index = self._indexes.setdefault(subject.model, LayerIndex())
        index.update(subject.model)
        if self._rows is None or self._rows_root is not index.root:
            self._rows, self._rows_root = self._build_rows(index, subject.model.name), index.root
            worst_row_indexes = (
                row_index for row_index, row in enumerate(self._rows) if row.module.anomaly == index.root.worst
            )
            self.cursor.set_default_index(next(worst_row_indexes, 0))
        role = self._role = self._role if self._is_role_selected else index.root.worst.role
        if (row := self.cursor.resolve_selection(self._rows, lambda row: row.module.name)) is None:
            return boxes.render_message("modules", self.get_empty_message(""), width, height)
        self._selected_row = row
        min_history_height = (
            max(6, height // 4) + (_READINGS_HEIGHT if height >= _TALL_LAYOUT_HEIGHT else 0) if height >= 14 else 0
        )
        list_height = (
            min(height - min_history_height, len(self._rows) + TABLE_OVERHEAD) if min_history_height else height
        )
        steps = index.steps
        title = make_line(
            make_span(subject.label, BOLD), make_span("  worst first" if self._is_worst_first else "  in order", DIM)
        )
        annotation = [make_span(f"sampled from step {steps[0]:,} to {steps[-1]:,}", DIM)]

        def build_table(visible_rows: list[layers.Row]) -> Table:
            return layers.build_table(index, visible_rows, role, self.source.cause is not None, self._folded_modules)

        return [
            *self.render_list(
                title, self._rows, build_table, (width, list_height), annotation, layers.build_legend(index, role)
            ),
            *(self._render_history(index, row, role, width, height - list_height) if min_history_height else ()),
        ]

    def _build_rows(self, index: LayerIndex, model_name: str) -> list[layers.Row]:
        if not self.query:
            return layers.list_rows(index, model_name, self._is_worst_first, self._folded_modules)
        rows = layers.list_rows(index, model_name, self._is_worst_first)
        matching_modules = (row.module for row in rows if self.matches_query(row.module.name, row.module.kind))
        return [layers.Row("", module.name or model_name, module) for module in matching_modules]

    def _render_history(self, index: LayerIndex, row: layers.Row, role: str, width: int, height: int) -> list[Line]:
        name, charts = row.module.name or row.label, layers.build_charts(index, row.module.name, self.source)
        if not charts:
            return boxes.render_message(
                name, "This module has no figures of its own. Choose one inside it.", width, height
            )
        ordered_charts = [charts[kind] for kind in sorted(charts, key=lambda kind: kind != role)]
        if height < 2 * _READINGS_HEIGHT:
            return render_chart_row(ordered_charts, width, height)
        readings = layers.build_readings_table(index, row.module.name)
        readings_height = len(readings.rows) + TABLE_OVERHEAD
        readings_panel = render_panel(name, [readings], width, readings_height, [make_span(row.module.kind, DIM)])
        return [*readings_panel, *render_chart_row(ordered_charts, width, height - readings_height)]
