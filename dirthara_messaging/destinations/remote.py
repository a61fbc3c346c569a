"""Hand a batch to a transport, so that no row passes an earlier one of its key."""

from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from contextvars import Context

from .. import tracing
from ..conf import Problems
from ..envelope import Envelope
from ..registry.event_loop import finish
from ..store import Store
from ..transports import Transport
from ..transports.loading import build_transport, try_transport
from .base import Destination
from .batch import Batch


class RemoteDestination(Destination):
    is_dispatched = True
    _transport: Transport | None = None

    @property
    def transport(self) -> Transport:
        if self._transport is None:
            self._transport = build_transport(self.settings)
        return self._transport

    @property
    def is_pipelined(self) -> bool:
        return _pipelines(self.transport)

    def check(self, problems: Problems) -> None:
        if transport := try_transport(self.settings, problems):
            transport.close()

    def deliver(self, batch: Batch, store: Store) -> None:
        self.mark_last_attempts(batch.claim.envelopes)
        send_remotely(batch, self.transport)

    def close(self) -> None:
        if self._transport is not None:
            self._transport.close()


def _pipelines(transport: Transport) -> bool:
    return type(transport).send_batch is not Transport.send_batch


def send_remotely(batch: Batch, transport: Transport) -> None:
    traced = tracing.enabled()

    def send(index: int, envelope: Envelope) -> None:
        if traced:
            with tracing.delivery_span([envelope], local=False):
                finish(transport.send(envelope))
        elif (result := transport.send(envelope)) is not None:
            finish(result)

    if not _pipelines(transport):
        batch.send_each(send)
        return
    envelopes = batch.claim.envelopes
    for wave in [range(len(envelopes))] if transport.stops_at_first_failure else _waves(envelopes):
        rows = batch.unblocked(wave)
        if rows and batch.begin(rows):
            Context().run(_send_wave, batch, transport, rows, traced)
            batch.in_flight = None


def _waves(envelopes: Sequence[Envelope]) -> list[list[int]]:
    """The nth wave has each key's nth row, and the first has every row without a key."""
    waves: list[list[int]] = [[]]
    seen: Counter[tuple[str | None, str]] = Counter()
    for index, envelope in enumerate(envelopes):
        number = 0
        if envelope.key:
            number = seen[envelope.tenant, envelope.key]
            seen[envelope.tenant, envelope.key] += 1
        if number == len(waves):
            waves.append([])
        waves[number].append(index)
    return waves


def _send_wave(batch: Batch, transport: Transport, rows: Sequence[int], traced: bool) -> None:
    envelopes = [batch.claim.envelopes[index] for index in rows]
    outcomes: Sequence[BaseException | None]
    try:
        with tracing.delivery_span(envelopes, local=False) if traced else nullcontext():
            outcomes = list(finish(transport.send_batch(envelopes)) or ())
            if traced:
                tracing.mark_failure(outcomes)
        if not 0 < len(outcomes) <= len(rows) or not all(o is None or isinstance(o, Exception) for o in outcomes):
            raise TypeError("send_batch() must return None or an exception for each envelope that it sent.")
    except BaseException as error:
        outcomes = [error] * len(rows)
    for index, envelope, outcome in zip(rows, envelopes, outcomes, strict=False):
        if not (batch.blocked_keys and batch.is_blocked(envelope)):
            batch.record(index, outcome)
    for envelope in envelopes[len(outcomes) :]:
        batch.block_key(envelope)
