"""Each call site's parameters and entropy over time."""

from __future__ import annotations

from typing import ClassVar

from gpumon.views.content import distributions
from gpumon.views.dashboard.keys import KeyBinding, bind_search_key
from gpumon.views.dashboard.pages.page import TABLE_OVERHEAD, ListPage, render_chart_grid
from gpumon.views.drawing import boxes
from gpumon.views.styled import Line

_MIN_CHART_HEIGHT = 6


class DistributionsPage(ListPage):
    title, short_title = "Distributions", "Dists"
    KEYS: ClassVar[list[KeyBinding]] = [bind_search_key("the call sites")]

    def draw(self, width: int, height: int) -> list[Line]:
        sites = [
            site for site in distributions.list_call_sites(self.source) if self.matches_query(site.name, site.location)
        ]
        if (
            site := self.cursor.resolve_selection(sites, lambda site: (site.process.id, site.name, site.location))
        ) is None:
            return boxes.render_message(
                "call sites", self.get_empty_message(distributions.EMPTY_MESSAGE), width, height
            )
        list_height = min(len(sites) + TABLE_OVERHEAD, max(TABLE_OVERHEAD + 1, height // 3))
        charts, row_count = (
            distributions.build_charts(site, self.source),
            max(1, (height - list_height) // _MIN_CHART_HEIGHT),
        )
        column_count = 1 if len(charts) <= min(row_count, 2) or width < 72 else 2
        return [
            *self.render_list("call sites", sites, distributions.build_table, (width, list_height)),
            *render_chart_grid(charts[: row_count * column_count], width, height - list_height, column_count),
        ]
