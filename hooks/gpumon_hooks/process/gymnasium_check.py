"""Checks the values that Gymnasium environments return. A non-finite reward can stay in a buffer for many steps."""

from __future__ import annotations

import sys

from gpumon_hooks.process import id_tables, patches
from gpumon_hooks.process.channel import channel
from gpumon_hooks.process.guard import copy_metadata, guarded, strip_hook_frames

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any

_SMALL_OBSERVATION_SIZE, _MAX_OBSERVATION_SIZE = 64, 1 << 16
# Gymnasium's wrappers that return the reward and the observation unchanged.
_PASS_THROUGH_WRAPPERS = (
    "Wrapper",
    "ActionWrapper",
    "TimeLimit",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
)
_FUNCTION = type(guarded)
_METHOD: Callable[[object, object], object] = type(channel.send)

# Keyed by the environment's id: a weak reference to it, and its step count.
_step_counters: dict[int, list[Any]] = {}
# Wrappers propagate a non-finite value. Only the innermost environment, which returns first, is reported.
_reported_fields: set[str] = set()


def install(core: ModuleType) -> None:
    def __init_subclass__(env_class: type, /, **kwargs: object) -> None:
        super(core.Env, env_class).__init_subclass__(**kwargs)
        guarded(_patch_step)(env_class)

    patches.replace_attribute(core.Env, "__init_subclass__", classmethod(__init_subclass__))
    subclasses = core.Env.__subclasses__()
    for env_class in subclasses:
        subclasses += env_class.__subclasses__()
        _patch_step(env_class)


def _patch_step(env_class: type) -> None:
    is_pass_through = env_class.__name__ in _PASS_THROUGH_WRAPPERS and str(env_class.__module__).startswith(
        "gymnasium."
    )
    if isinstance(step := vars(env_class).get("step"), _FUNCTION) and not is_pass_through:
        patches.replace_attribute(env_class, "step", _CheckedStep(step))


class _CheckedStep:
    def __init__(self, step: Callable[..., object]) -> None:
        vars(self).update(vars(step))
        copy_metadata(self, step)
        self._step = step

    def __getattr__(self, name: str) -> object:
        return getattr(self._step, name)

    def __get__(self, environment: object, _owner: object = None) -> object:
        return self if environment is None else _METHOD(self, environment)

    def __call__(self, environment: Any, /, *args: object, **kwargs: object) -> object:
        try:
            result = self._step(environment, *args, **kwargs)
        except BaseException as error:
            strip_hook_frames(error)
            raise
        if type(environment).step is self:  # Not a base class's, called through super().
            _check_step_result(environment, self._step, result)
        return result

    def __reduce__(self) -> tuple[object, ...]:
        """A class that is pickled by value gets its own method back."""
        return next, (iter([self._step]),)


@guarded
def _check_step_result(environment: object, step: Callable[..., object], result: object) -> None:
    if (counter := _step_counters.get(id(environment))) is None:
        counter = _step_counters[id(environment)] = [id_tables.create_reference(environment, _step_counters), 0]
    counter[1] += 1
    if type(result) is not tuple or len(result) < 2:
        return
    observation, reward = result[0], result[1]
    numpy = sys.modules["numpy"]
    if type(observation) is numpy.ndarray and type(reward) in (float, int, numpy.float64, numpy.float32):  # noqa: SIM102
        # Fast path for the usual case, at a tenth of the cost of numpy.isfinite.
        if observation.size <= _SMALL_OBSERVATION_SIZE and observation.ndim == 1 and observation.dtype.kind == "f":
            total = sum(observation.tolist(), float(reward))
            if total - total == 0:
                return
    parts = observation.items() if type(observation) is dict else [(None, observation)]
    for role, name, value in (("reward", None, reward), *(("observation", *part) for part in parts)):
        if (nonfinite := _find_nonfinite(value)) is None:
            continue
        field = f"{role}" if name is None else f"{role}[{name!r}]"
        if field not in _reported_fields:
            _reported_fields.add(field)
            frame = [step.__code__.co_filename, step.__code__.co_firstlineno, step.__code__.co_name]
            channel.send(
                "bad_environment",
                name=type(environment).__name__,
                step=counter[1],
                field=field,
                value=nonfinite,
                frames=[frame],
            )


def _find_nonfinite(value: Any) -> str | None:
    numpy = sys.modules["numpy"]
    if type(value) is numpy.ndarray:
        if value.dtype.kind != "f" or value.size > _MAX_OBSERVATION_SIZE or (finite := numpy.isfinite(value)).all():
            return None
        value = value[~finite][0]
    if not isinstance(value, (float, numpy.floating)) or (number := float(value)) - number == 0:
        return None
    return "NaN" if number != number else repr(number)
