"""The sections of a post-mortem, in reading order."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from gpumon.views.content import (
    batches,
    cause,
    distributions,
    layers,
    machine_state,
    output,
    stacks,
    timeline,
    training,
)
from gpumon.views.content.blocks import Block, Facts, Heading, Listing, Paragraph, Section, make_note
from gpumon.views.content.layer_index import LayerIndex
from gpumon.views.sources.source import Source
from gpumon_hooks.formats import tape
from gpumon_hooks.formats.events import ACTIVATION

CAUSE, TIMELINE = "Cause", "Timeline"
_MAX_TRAINERS, _MAX_SITES, _MAX_MODULES, _MAX_OUTPUT_LINES = 4, 4, 40, 60
_MAX_OUTPUT_BYTES = 64 << 10


def _build_batch_blocks(source: Source) -> Iterator[Block]:
    is_light = source.state.start and source.state.start.get("light")
    reason = "the job ran with --light" if is_light else "only a bundle of a recorded step holds them"
    return batches.build_blocks(source, tape.INPUT, f"No batch was kept: {reason}.")


def _build_parameter_blocks(source: Source) -> Iterator[Block]:
    return batches.build_blocks(
        source, tape.DISTRIBUTION, "No distribution's parameters were kept from the last steps."
    )


def _build_training_blocks(source: Source) -> Iterator[Block]:
    trainers = training.list_trainers(source)
    if not trainers:
        yield make_note(f"{training.describe_missing_steps(source).capitalize()}.")
    for trainer in trainers[:_MAX_TRAINERS]:
        yield Heading(trainer.label, training.format_step_rate(trainer) or "")
        yield from training.build_charts(source, trainer)
        yield from filter(None, [training.build_phase_table(trainer)])
        yield from (
            [Facts([("gpumon's hooks", overhead)])] if (overhead := training.format_hook_overhead(trainer)) else []
        )
    if len(trainers) > _MAX_TRAINERS:
        yield make_note(f"and {len(trainers) - _MAX_TRAINERS} more optimizers")


def _build_layer_blocks(source: Source) -> Iterator[Block]:
    if not (models := layers.list_models(source)):
        yield make_note(layers.describe_missing_samples(source))
    for process_model in models[:_MAX_TRAINERS]:
        index = LayerIndex()
        index.update(process_model.model)
        rows = layers.list_rows(index, process_model.model.name)
        yield Heading(
            process_model.label,
            f"the first {_MAX_MODULES} of {len(rows)}, worst first" if len(rows) > _MAX_MODULES else "",
        )
        yield layers.build_table(index, rows[:_MAX_MODULES], ACTIVATION, source.cause is not None)
        yield Paragraph(layers.build_legend(index, ACTIVATION))


def _build_distribution_blocks(source: Source) -> Iterator[Block]:
    sites = distributions.list_call_sites(source)
    yield distributions.build_table(sites[: 4 * _MAX_SITES]) if sites else make_note(distributions.EMPTY_MESSAGE)
    for site in sites[:_MAX_SITES]:
        yield Heading(site.name, site.location)
        yield from (chart for chart in distributions.build_charts(site, source) if chart.traces[0].ys)


def _build_output_blocks(source: Source) -> Iterator[Block]:
    text = source.read_output(_MAX_OUTPUT_BYTES)
    lines = [output_line.format_line() for output_line in output.parse_output(text or "")[-_MAX_OUTPUT_LINES:]]
    yield (
        Listing(lines)
        if lines
        else make_note(output.NOT_CAPTURED_MESSAGE if text is None else "The job printed nothing.")
    )


SectionBuilder = Callable[[Source], Iterable[Block]]

# The dashboard shows these sections on its verdict page. The other sections have their own pages.
EVIDENCE_BUILDERS: dict[str, SectionBuilder] = {
    CAUSE: cause.build_blocks,
    TIMELINE: timeline.build_blocks,
    "Stacks": stacks.build_blocks,
    "Batches": _build_batch_blocks,
    "Parameters": _build_parameter_blocks,
    "CUDA": machine_state.build_cuda_blocks,
    "Environment": machine_state.build_environment_blocks,
}
_HISTORY_BUILDERS: dict[str, SectionBuilder] = {
    "Training": _build_training_blocks,
    "Layers": _build_layer_blocks,
    "Distributions": _build_distribution_blocks,
}


def build_sections(source: Source) -> list[Section]:
    """Builds the sections of the report, omitting those that have no data."""
    builders = {CAUSE: cause.build_blocks, **_HISTORY_BUILDERS, **EVIDENCE_BUILDERS, "Output": _build_output_blocks}
    all_sections = [Section(title, list(build(source))) for title, build in builders.items()]
    first, *rest = all_sections
    first = first if source.cause else first._replace(title="Verdict")
    return [first, *(section for section in rest if not all(isinstance(block, Paragraph) for block in section.blocks))]
