"""Checks an engine against its probe at first use, and decides which trials a saved file keeps."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

from trtcore._base.cache import Cache, digest_of
from trtcore._base.errors import AccuracyError, warn
from trtcore._base.version import __version__
from trtcore._engines.network import deserialize_structure
from trtcore._engines.packed_weights import views_in
from trtcore._engines.plan import DUE, NEVER, Plan
from trtcore._runtime.drivers.probes.calls import Call, Run
from trtcore._runtime.drivers.probes.making import MOST_WORK, make_trial

# Made-up inputs may meet a near-tie, so an engine is wrong only if a result differs in each of this many trials.
_TRIALS = 3
# The most work that a save spends on the probe of an engine that has already run. An engine that needs more gets its
# probe if it is ever rebuilt.
_SPARE_WORK = 1 << 35


def encoded(trial: Sequence[Call]) -> list[dict[str, Any]]:
    return [dataclasses.asdict(call) for call in trial]


def _trial(plan: Plan, number: int, cache: Cache, most_work: int = MOST_WORK) -> list[dict[str, Any]]:
    """Returns the trial with this number from the plan, or else makes it from the plan's network.

    The list is empty if neither is possible.
    """
    if number < len(kept := plan.facts.get("probe", [])):
        return kept[number]
    if not plan.portable:
        return []
    name = f"{digest_of(__version__, plan.digest, str(number)).hex()}.probe"
    if (cached := cache.read(name)) is not None:
        return json.loads(bytes(cached))
    network = dataclasses.replace(deserialize_structure(bytes(plan.network)), weights=views_in(_writable(plan.weights)))
    if trial := encoded(make_trial(network, number, most_work)):
        cache.write(name, json.dumps(trial).encode())
    return trial


def _writable(buffer: Any) -> Any:
    """Returns the buffer, or a copy if it is read-only, since PyTorch warns of a tensor over read-only memory."""
    return bytearray(buffer) if memoryview(buffer).readonly else buffer


def facts_for_file(plan: Plan, portable: bool, cache: Cache) -> dict[str, Any]:
    """Returns the plan's facts, with the trials that a saved file should keep.

    A file that is not portable has no network from which to make more trials, so it gets all of them now.
    """
    facts = plan.facts
    is_due = facts.get("check") == DUE
    if len(plan.engine) == 0 or facts.get("check") == NEVER or not (is_due or portable):
        return facts
    trials = list(facts.get("probe", []))
    for number in range(len(trials), 1 if portable else _TRIALS):
        if not (trial := _trial(plan, number, cache, MOST_WORK if is_due else _SPARE_WORK)):
            break
        trials.append(trial)
    return facts | {"probe": trials}


def check(plan: Plan, cache: Cache, run: Run) -> None:
    """Checks the plan's engine if it is due, and raises AccuracyError if it fails. `run` calls that engine."""
    if plan.facts.get("check") != DUE:
        return
    wrong: dict[tuple[int | None, str], str] = {}
    for number in range(_TRIALS):
        calls = list(map(Call.read, _trial(plan, number, cache)))
        if wrong and not calls:
            warn(
                f"{_described(plan, wrong)} No further trial can be made here to tell a fault from rounding; for an "
                "ONNX model that needs trtcore[onnx]. Compare the results with the model's before you rely on them."
            )
        found = {(call.optimum, name): how for call in calls for name, how in call.objections(run).items()}
        if not (wrong := {key: how for key, how in found.items() if number == 0 or key in wrong}):
            return
    raise AccuracyError(
        f"{_described(plan, wrong)} Compile the model again on this machine, where verify names the operator at "
        "fault; or use another TensorRT release, or executor='reference'."
    )


def _described(plan: Plan, wrong: Mapping[tuple[int | None, str], str]) -> str:
    (_, name), how = next(iter(wrong.items()))
    return (
        f"this engine was built by {plan.facts['builder']} without being run, and on this GPU it fails its check: for "
        f"made-up inputs, its result '{name}' differs from the reference executor's: {how}."
    )
