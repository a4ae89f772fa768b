"""One bucket's requests, from the first attempt to the last. Runs on the pool's event loop."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Coroutine, Mapping
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

from s3stream.errors import BadSampleError, MissingObjectError, printable
from s3stream.stats import Ledger
from s3stream.store import replies
from s3stream.store.base import MAX_OBJECT_BYTES, ObjectRef
from s3stream.store.credentials import CredentialChain, no_answer
from s3stream.store.failure import Failure
from s3stream.store.gate import Gate
from s3stream.store.hedging import Hedging
from s3stream.store.options import S3Options
from s3stream.store.retry import FIRST_CONTACT_SECONDS, RetryPlan
from s3stream.store.route import Route, find_route
from s3stream.store.signers import LeanSigner, Request, SdkSigner
from s3stream.store.transport import Reply, Transport

T = TypeVar("T")
Attempt = Callable[[float], Coroutine[Any, Any, T]]
"""Takes the seconds of silence to bear."""

log = logging.getLogger("s3stream")

_LONGEST_PAGE = 32 << 20
# An attempt that trickles is ended too: it gets a few silences' time, plus its size at this rate.
_SLOWEST_BYTES_PER_SECOND = 20_000
_SECONDS_BETWEEN_COMPLAINTS = 30.0


class Client:
    def __init__(self, route: Route, options: S3Options, gate: Gate, ledger: Ledger) -> None:
        self._route, self._options, self._gate, self._ledger = route, options, gate, ledger
        self._chain = CredentialChain(options.profile, route.region)
        special = route.needs_sdk_signing and not options.anonymous
        self._signer = (SdkSigner if special else LeanSigner)(options, self._chain)
        self._transports: dict[Route, Transport] = {}
        self._hedging = Hedging()
        self._clock_offset = 0.0
        self._contacted = False
        self._complained_at = 0.0
        self._running: set[asyncio.Task[Any]] = set()

    async def get(self, ref: ObjectRef) -> bytes:
        """`ref.key` is the whole key."""
        action = f"read s3://{self._route.bucket}/{ref.key}"
        if ref.size > MAX_OBJECT_BYTES:
            cause, remedy = (
                f"it has {ref.size:,} bytes, and the limit is 1 GiB",
                "Leave it out with --exclude",
            )
            raise Failure(cause, remedy, BadSampleError).to_error(action, 0, 0)

        def on_success(headers: Mapping[str, str]) -> None:
            replies.check_version(ref, headers, self._route)
            self._made_contact()

        async def attempt(silence: float) -> bytes:
            started = time.monotonic()
            _, headers, body = await self._send(Request(ref.key, {}), silence, ref.size, on_success)
            if len(body) != ref.size:
                raise Failure(f"{len(body):,} bytes arrived instead of {ref.size:,}", at_once=True)
            if self._options.verify_md5:
                replies.check_md5(body, headers, self._route)
            self._hedging.finished(ref.size, time.monotonic() - started)
            self._ledger.add("bytes", ref.size)
            return replies.unpack(body, headers)

        return await self._persist(action, attempt, ref.size, hedge=True)

    async def list_page(self, prefix: str, token: str | None) -> replies.Page:
        query = {"list-type": "2", "encoding-type": "url", "prefix": prefix}
        if token:
            query["continuation-token"] = token

        async def attempt(silence: float) -> replies.Page:
            # A page takes a server far longer than an object does.
            reply = await self._send(Request("", query), 3 * silence, _LONGEST_PAGE, lambda _: None)
            page = replies.parse_page(reply.body, prefix, self._route)
            self._made_contact()
            return page

        return await self._persist(f"list s3://{self._route.bucket}/{prefix}", attempt, 0, hedge=False)

    async def close(self) -> None:
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)
        self._chain.close()
        await self._signer.close()
        for transport in self._transports.values():
            await transport.close()

    async def _persist(self, action: str, attempt: Attempt[T], size: int, *, hedge: bool) -> T:
        """Repeat `attempt` until it succeeds or the plan gives up."""
        task = asyncio.current_task()
        assert task is not None
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        # The place is kept through pauses: a struggling store then gets fewer requests, not new ones.
        await self._gate.enter(size)
        try:
            plan = RetryPlan(self._options.retry_for, time.monotonic())
            while True:
                try:
                    return await self._race(attempt, plan, size, hedge)
                except Failure as caught:
                    failure = caught
                now = time.monotonic()
                pause = plan.pause_after(failure, now, self._has_contact())
                if pause is None:
                    raise failure.to_error(action, len(plan.failures), now - plan.started)
                self._report(action, failure, now, now - plan.started)
                await asyncio.sleep(pause)
                self._ledger.add("retries")
        finally:
            self._gate.leave(size)

    async def _race(self, attempt: Attempt[T], plan: RetryPlan, size: int, hedge: bool) -> T:
        """One attempt, and a copy of it if it is late."""

        def launch() -> asyncio.Task[T]:
            task = asyncio.ensure_future(attempt(plan.silence))
            # A loser's error is of no interest. Fetching it keeps asyncio from logging it.
            task.add_done_callback(lambda _: task.cancelled() or task.exception())
            return task

        racers = {launch()}
        deadline = time.monotonic() + 6 * plan.silence + size / _SLOWEST_BYTES_PER_SECOND
        first_contact_ends = plan.started + FIRST_CONTACT_SECONDS
        try:
            while True:
                wake = deadline if self._contacted else min(deadline, first_contact_ends)
                timeout = max(wake - time.monotonic(), 0.01)
                if hedge:
                    timeout = min(timeout, self._hedging.delay(size))
                done, racers = await asyncio.wait(
                    racers, timeout=timeout, return_when=asyncio.FIRST_COMPLETED
                )
                for task in sorted(done, key=lambda task: task.exception() is not None):
                    error = task.exception()
                    if error is None:
                        self._gate.speed_up()
                        return task.result()
                    if not racers or not isinstance(error, Failure) or error.tries == 1:
                        raise error
                now = time.monotonic()
                if now >= first_contact_ends and not self._has_contact():
                    raise plan.failures[-1] if plan.failures else self._too_slow()
                if now >= deadline:
                    raise self._too_slow()
                may_hedge = hedge and self._contacted and len(racers) == 1 and self._hedging.affordable(now)
                if may_hedge and self._gate.try_enter(size):
                    self._hedging.spend()
                    self._ledger.add("hedges")
                    copy = launch()
                    copy.add_done_callback(lambda _: self._gate.leave(size))
                    racers.add(copy)
                    hedge = False
        except Failure as failure:
            self._heed(failure)
            raise
        finally:
            for task in racers:
                task.cancel()

    async def _send(
        self, request: Request, silence: float, most: int, on_success: Callable[[Mapping[str, str]], None]
    ) -> Reply:
        route = self._route
        signed = await self._signer.sign(request, route, self._clock_offset)
        if route not in self._transports:
            self._transports[route] = Transport(route)
        self._ledger.add("requests")
        reply = await self._transports[route].get(signed, silence, most, on_success)
        if reply.status == 200:
            return reply
        said = replies.error_fields(reply.body)
        if "Message" in said:
            said["Message"] = signed.censor(said["Message"])
        raise replies.judge_refusal(reply.status, reply.headers, said, route, bool(request.key))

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
        if self._chain.waiting:
            return no_answer()
        return Failure(f"{self._route.origin} did not answer in time", signal="stalled")

    def _made_contact(self) -> None:
        if not self._contacted:
            self._contacted = True
            self._ledger.add("contacts")

    def _has_contact(self) -> bool:
        # Another process's success counts: a worker that starts during an outage must sit it out.
        self._contacted = self._contacted or self._ledger.total("contacts") > 0
        return self._contacted

    def _report(self, action: str, failure: Failure, now: float, waited: float) -> None:
        level = logging.DEBUG
        if waited > 10 and now > self._complained_at + _SECONDS_BETWEEN_COMPLAINTS:
            level, self._complained_at = logging.WARNING, now
        if log.isEnabledFor(level):
            log.log(
                level,
                "Still trying to %s after %.0f s: %s",
                printable(action),
                waited,
                printable(failure.cause),
            )
