"""One bucket's requests, from the first attempt to the last. Runs on the pool's event loop."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Any, Generic, TypeVar

from s3stream.errors import MissingObjectError
from s3stream.stats import SharedCounters
from s3stream.store import replies
from s3stream.store.base import ObjectRef, Timed
from s3stream.store.connection import OnSuccess, Reply
from s3stream.store.contact import Contact
from s3stream.store.credentials import CredentialChain, no_answer
from s3stream.store.failure import Failure
from s3stream.store.gate import Gate
from s3stream.store.hedging import Hedging
from s3stream.store.options import S3Options
from s3stream.store.pages import Page, parse_page
from s3stream.store.persisting import Persistence
from s3stream.store.retry import FIRST_CONTACT_SECONDS, RetryPlan, longest_attempt
from s3stream.store.route import find_route
from s3stream.store.signers import LeanSigner, Request, SdkSigner
from s3stream.store.transport import Transport
from s3stream.store.watch import Watch

T = TypeVar("T")

_LONGEST_PAGE = 32 << 20
_SECONDS_BETWEEN_LOOKS = 0.25


@dataclass(slots=True)
class _Job(Generic[T]):
    action: str
    """What messages say could not be done."""
    attempt: Callable[[float], Coroutine[Any, Any, T]]
    """Takes the seconds of silence to bear."""
    size: int
    hedged: bool


class Client:
    def __init__(self, contact: Contact, options: S3Options, gate: Gate, counters: SharedCounters) -> None:
        self._contact, self._options, self._gate, self._counters = contact, options, gate, counters
        self._route = route = contact.route()
        self._chain = CredentialChain(options.profile, route.region)
        special = route.needs_sdk_signing and not options.anonymous
        self._signer = (SdkSigner if special else LeanSigner)(options, self._chain)
        self._transports: dict[str, Transport] = {}
        self._hedging = Hedging()
        self._clock_offset = 0.0
        self._contacted = False
        self._recorded: object = None
        self._persistence = Persistence(gate, options.retry_for, counters, self._has_contact)

    async def get(self, ref: ObjectRef, moments: list[float] | None = None) -> bytes:
        """`ref.key` is the whole key. `moments` gets each attempt's start and first byte, and bars hedges."""
        action = f"read s3://{self._route.bucket}/{ref.key}"

        def on_success(headers: Mapping[str, str]) -> None:
            replies.check_version(ref, headers, self._route)
            self._made_contact()
            if moments is not None:
                moments.append(time.perf_counter())

        async def attempt(silence: float) -> bytes:
            replies.check_size(ref)
            started = time.monotonic()
            if moments is not None:
                moments.append(time.perf_counter())
            _, headers, body = await self._send(Request(ref.key, {}), silence, ref.size, on_success)
            if len(body) != ref.size:
                raise Failure(f"{len(body):,} bytes arrived instead of {ref.size:,}", at_once=1)
            if self._options.verify_md5:
                replies.check_md5(body, headers, self._route)
            self._hedging.finished(ref.size, time.monotonic() - started)
            self._counters.add("bytes", ref.size)
            return replies.unpack(body, headers)

        return await self._persist(_Job(action, attempt, ref.size, hedged=moments is None))

    async def timed_get(self, ref: ObjectRef) -> Timed:
        moments: list[float] = []
        body = await self.get(ref, moments)
        return Timed(body, moments[-1] - moments[-2], time.perf_counter() - moments[-2])

    async def stat(self, key: str) -> ObjectRef:
        """By a GET that is broken off, since a HEAD's refusal does not say why."""

        async def attempt(silence: float) -> ObjectRef:
            headers = (await self._send(Request(key, {}), silence, 0, lambda _: None)).headers
            self._made_contact()
            return ObjectRef(
                key, int(headers.get("content-length", 0)), replies.clean_etag(headers.get("etag", ""))
            )

        return await self._persist(_Job(f"read s3://{self._route.bucket}/{key}", attempt, 0, hedged=False))

    async def list_page(self, prefix: str, token: str | None, after: str | None) -> Page:
        query = {"list-type": "2", "encoding-type": "url", "prefix": prefix}
        if token:
            query["continuation-token"] = token
        if after:
            query["start-after"] = prefix + after

        async def attempt(silence: float) -> Page:
            # A page takes a server far longer than an object does.
            reply = await self._send(Request("", query), 3 * silence, _LONGEST_PAGE, lambda _: None)
            page = parse_page(reply.body, prefix, self._route)
            self._made_contact()
            return page

        return await self._persist(_Job(f"list s3://{self._route.bucket}/{prefix}", attempt, 0, hedged=False))

    async def close(self) -> None:
        self._chain.close()
        await self._signer.close()
        for transport in self._transports.values():
            transport.close()

    def _persist(self, job: _Job[T]) -> Coroutine[Any, Any, T]:
        return self._persistence.run(job.action, job.size, partial(self._attempt, job))

    async def _attempt(self, job: _Job[T], plan: RetryPlan) -> T:
        watch: Watch[T] = Watch()
        self._look_later(watch, job, plan, time.monotonic())
        try:
            return await watch.run(job.attempt(plan.silence))
        except Failure as failure:
            self._heed(failure)
            raise

    def _look_later(self, watch: Watch[T], job: _Job[T], plan: RetryPlan, started: float) -> None:
        delay = self._hedging.delay(job.size) if job.hedged and self._contacted else _SECONDS_BETWEEN_LOOKS
        watch.timer = asyncio.get_running_loop().call_later(delay, self._look, watch, job, plan, started)

    def _look(self, watch: Watch[T], job: _Job[T], plan: RetryPlan, started: float) -> None:
        """At an attempt that is late: end it if it has had its time, or send a copy if that is affordable."""
        now = time.monotonic()
        if not self._has_contact() and now >= plan.started + FIRST_CONTACT_SECONDS:
            return watch.end(plan.failures[-1] if plan.failures else self._too_slow())
        if now >= started + longest_attempt(plan, job.size):
            return watch.end(self._too_slow())
        is_late = job.hedged and self._contacted and now + 0.005 >= started + self._hedging.delay(job.size)
        if is_late and not watch.rival and self._hedging.affordable(now) and self._gate.try_enter(job.size):
            self._hedging.spend()
            self._counters.add("hedges")
            copy = asyncio.ensure_future(job.attempt(plan.silence))
            copy.add_done_callback(lambda _: self._gate.leave(job.size))
            watch.race(copy)
        return self._look_later(watch, job, plan, started)

    async def _send(self, request: Request, silence: float, most: int, on_success: OnSuccess) -> Reply:
        route = self._route
        signed = await self._signer.sign(request, route, self._clock_offset)
        if signed.origin not in self._transports:
            self._transports[signed.origin] = Transport(signed.origin, route)
        self._counters.add("requests")
        reply = await self._transports[signed.origin].get(signed, silence, most, on_success)
        if reply.status == 200:
            return reply
        said = replies.error_fields(reply.body)
        if "Message" in said:
            said["Message"] = signed.censor(said["Message"])
        failure = replies.judge_refusal(reply.status, reply.headers, said, route, bool(request.key))
        if self._options.anonymous and said.get("Code") == "AccessDenied":
            failure.remedy = "Unless it is public, drop --no-sign-request or anonymous=True"
        raise failure

    def _heed(self, failure: Failure) -> None:
        """Put right what the next attempt, or any other request, would fail on again."""
        if failure.signal == "slow down":
            self._gate.slow_down()
            self._hedging.slowed_down(time.monotonic())
        elif failure.signal == "credentials":
            self._chain.distrust()
        elif failure.signal == "clock":
            with contextlib.suppress(ValueError):  # With no date to go by, the failure's tries run out.
                self._clock_offset = parsedate_to_datetime(failure.detail).timestamp() - time.time()
        elif failure.signal == "region" and failure.detail != self._route.region:
            self._route = find_route(self._route.bucket, self._options, failure.detail)
        elif failure.error is MissingObjectError:
            self._made_contact()

    def _too_slow(self) -> Failure:
        if self._chain.is_holding_up:
            return no_answer()
        return Failure(f"{self._route.origin} did not answer in time", signal="stalled")

    def _made_contact(self) -> None:
        if self._recorded is not self._route:
            self._contacted, self._recorded = True, self._route
            self._contact.record(self._route)

    def _has_contact(self) -> bool:
        self._contacted = self._contacted or self._contact.is_made()
        return self._contacted
