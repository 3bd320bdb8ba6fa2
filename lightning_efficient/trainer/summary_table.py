"""The figures of a finished run, and the table that shows them."""

from collections.abc import Iterator

_Row = tuple[str, str, str]


class Summary(dict[str, float]):
    """What the pieces gained on this rank, by the names in docs/summary.md. Prints as a table."""

    def __str__(self) -> str:
        rows = [*self._steps(), *self._memory(), *self._bytes(), *self._times()]
        widths = [max((len(row[column]) for row in rows), default=0) for column in (0, 1)]
        return "\n".join(f"{a:<{widths[0]}}  {b:<{widths[1]}}  {c}".rstrip() for a, b, c in rows)

    def _steps(self) -> Iterator[_Row]:
        if "steps" in self:
            skipped = f"{self['skipped_steps']:,.0f} of {self['steps']:,.0f}"
            scale = self.get("loss_scale")
            yield "Steps skipped", skipped, f"the loss scale ended at {scale:.8g}" if scale else ""
        if "accumulation_steps" in self:
            size = self.get("micro_batch_size")
            samples = "as loaded" if size is None else _count(size, "sample", "samples")
            batches = _count(self["accumulation_steps"], "batch", "batches")
            yield "Micro-batch size", samples, f"{batches} of the loader to a step"

    def _memory(self) -> Iterator[_Row]:
        if "blocks" not in self:
            return
        blocks = f"{self['checkpointed_modules']:,.0f} of {self['blocks']:,.0f}"
        if "peak_mib" not in self:
            yield "Blocks recomputed", blocks, "`measure=True` would show the memory saved"
            return
        yield "Blocks recomputed", blocks, ""
        peak, unsaved = self["peak_mib"], self["unwrapped_peak_mib"]
        share = f"{peak / unsaved:.0%} of {_size(unsaved)} without checkpointing"
        yield "Memory of a step", _size(peak), share

    def _bytes(self) -> Iterator[_Row]:
        if not self.get("sent_mib"):
            return
        sent, dense = self["sent_mib"], self["dense_mib"]
        ratio = max(dense / sent, sent / dense)
        times = f"{ratio:,.{0 if ratio >= 10 else 1}f}x {'fewer' if sent <= dense else 'more'}"
        against = f"{times} than" if ratio >= 1.05 else "level with"
        yield "Bytes sent", _size(sent), f"{against} {_size(dense)} dense"
        if checkpoints := self["checkpoints_mib"]:
            yield "  for checkpoints", _size(checkpoints), ""
        if link_test := self["link_test_mib"]:
            yield "  for a link test", _size(link_test), ""

    def _times(self) -> Iterator[_Row]:
        if "wait_ms" not in self:
            return
        wait, compute = self["wait_ms"], self["compute_ms"]
        parts = f"{_time(compute)} computing, {_time(wait)} waiting"
        yield "Compression a step", _time(wait + compute), parts
        if (dense := self.get("dense_wait_ms")) is None:
            return
        speed = self.get("link_mbit_per_s")
        link = f", on a link of {speed:,.0f} Mbit/s" if speed else ""
        yield "Dense would wait", _time(dense), f"estimated{link}"
        if self["settled_steps"]:
            gain = dense - wait - compute
            yield f"Time {'saved' if gain >= 0 else 'lost'} a step", _time(abs(gain)), ""
        else:
            yield "Time saved a step", "unknown", "the first 20 steps are slower than the rest"


def _count(number: float, one: str, many: str) -> str:
    return f"{number:,.0f} {one if number == 1 else many}"


def _size(mib: float) -> str:
    if mib >= 1024:
        return f"{mib / 1024:,.2f} GiB"
    return f"{mib:,.1f} MiB" if mib >= 1 else f"{mib * 1024:,.1f} KiB"


def _time(ms: float) -> str:
    return f"{ms:,.{0 if ms >= 10 else 1}f} ms"
