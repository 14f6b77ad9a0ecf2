"""A program's estimated timeline and per-layer figures, which all sections of the report share."""

from collections import defaultdict
from collections.abc import Iterable
from enum import Enum
from heapq import nlargest

from irc.options import Driver
from irc.program.estimate import Event, timeline
from irc.program.program import Place, Program
from irc.program.steps import Compute, Task
from irc.report.layers import LayerRow, layer_rows
from irc.report.text import duration

MAX_LISTED_LAYERS = 1000


class Cause(Enum):
    """The bottleneck of a layer.

    The values match `LayerRow.bound`, and the names in lower case are CSS classes.
    """

    MACS = "MACs"
    MEMORY = "memory"
    STARTS = "task starts"
    HOST = "host"
    PACKING = "packing"

    @property
    def style(self) -> str:
        return self.name.lower()


def style_of(row: LayerRow) -> str | None:
    """Return the CSS class of a layer's bottleneck, or None if the layer costs nothing.

    A layer on the host always has a class, even if its time rounds to zero.
    """
    if row["bound"]:
        return Cause(row["bound"]).style
    return Cause.HOST.style if row["place"] == Place.HOST else None


class EstimatedRun:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.summary = program.summary()
        # With the rocket driver, cores share no buffers, so each core runs the whole program on its
        # own input.
        self.is_replicated = program.target is Driver.ROCKET and program.cores > 1
        self.events = timeline(program)
        self.rows = layer_rows(program, self.events)
        self.total_us = max((event.end for event in self.events), default=0.0)
        slowest = nlargest(MAX_LISTED_LAYERS, self.rows, key=lambda row: row["estimated_us"])
        self.listed = {row["index"] for row in slowest}
        self._task_causes = self._causes_of_tasks()
        self.spent = self._time_spent()

    def share(self, microseconds: float) -> float:
        return microseconds / self.total_us if self.total_us else 0.0

    def cause(self, event: Event) -> Cause:
        if isinstance(event.step, Task):
            return self._task_causes[event.step.layer]
        on_host = self.program.layers[event.step.layer].place is Place.HOST
        return Cause.HOST if on_host and isinstance(event.step, Compute) else Cause.PACKING

    def link(
        self, row: LayerRow, tip: str | None = None, layers: Iterable[int] = ()
    ) -> dict[str, object]:
        """Return the HTML attributes that link a shape to the table row of the layer `row`.

        A layer that the table omits gets only a tooltip. The shape is also highlighted whenever one
        of `layers` is.
        """
        others = sorted(self.listed.intersection(layers) - {row["index"]})
        also = {"data_also": " ".join(map(str, others)) or None}
        if row["index"] in self.listed:
            return {"data_layer": row["index"], "data_tip": tip, **also}
        return {"data_tip": f"{row['origin']}: {tip or duration(row['estimated_us'])}", **also}

    def _causes_of_tasks(self) -> dict[int, Cause]:
        """Return the bottleneck of each layer's NPU tasks, by layer index.

        A layer that is bound by packing is measured again without its packing, so that its tasks
        get their own bottleneck.
        """
        rows = [row for row in self.rows if row["tasks"]]
        outweighed = {row["index"] for row in rows if row["bound"] == Cause.PACKING.value}
        if outweighed:
            tasks = (event for event in self.events if isinstance(event.step, Task))
            rows += layer_rows(self.program, [e for e in tasks if e.step.layer in outweighed])
        return {row["index"]: Cause(row["bound"]) for row in rows if row["tasks"]}

    def _time_spent(self) -> dict[tuple[int, Cause], float]:
        """Split the run's total time, in microseconds, by layer index and bottleneck.

        Cores run in parallel, so each moment is divided evenly among the events that span it.
        """
        moments = sorted(
            (time, ends, index)
            for index, event in enumerate(self.events)
            for ends, time in enumerate((event.start, event.end))
        )
        spent: dict[tuple[int, Cause], float] = defaultdict(float)
        running: dict[int, tuple[int, Cause]] = {}
        before = 0.0
        for time, ends, index in moments:
            for key in running.values():
                spent[key] += (time - before) / len(running)
            if ends:
                del running[index]
            else:
                running[index] = self.events[index].step.layer, self.cause(self.events[index])
            before = time
        return {key: time for key, time in spent.items() if time}
