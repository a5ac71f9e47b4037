"""A budget for thinking, and longer thinking, on any engine.

An engine knows nothing of either. A rollout is sampled in *legs*, which are ordinary requests that
resume the tokens so far. After each leg its text is read. Where a control applies, the tokens from
there on are dropped, the control's own are forced, and the next leg goes on from them.

What happens next depends only on a rollout's tokens and on which of them were forced, so a paused
rollout goes on as if it had never stopped.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from cuelab.core.hashing import seed_of
from cuelab.core.types import Completion, Finish, Request, Sampling
from cuelab.engines.protocol import Engine
from cuelab.engines.stops import Stops
from cuelab.text.thinking import ThinkingFormat, first_close, first_opening
from cuelab.text.tokenizer import Tokenizer

WAIT = "Wait"
_OPENING_TOKENS = 8  # allowed for, in a first leg, if the model has yet to open its thinking


@dataclass(frozen=True, slots=True, kw_only=True)
class _Thought:
    """Where a rollout's thinking lies among its tokens."""

    form: ThinkingFormat
    start: int  # the first token after the opening delimiter
    close_start: int | None = None  # the token in which the closing delimiter begins
    close_end: int | None = None  # the first token after it
    before_close: str = ""  # what that first token holds before the delimiter


def _ids_before_a_word(text: str, tokenizer: Tokenizer) -> tuple[int, ...]:
    """Some tokenizers split a blank line in two when a word follows, and a model knows it so."""
    before_word = tokenizer.encode_continuation(text + "A")[:-1]
    if tokenizer.decode_continuation(before_word) == text:
        return before_word
    return tokenizer.encode_continuation(text)


class _ControlledRollout:
    """The tokens so far of a request that has a `ThinkingControl`."""

    def __init__(self, request: Request, tokenizer: Tokenizer, stops: Stops) -> None:
        assert request.thinking
        self._request = request
        self._control = request.thinking
        self._tokenizer = tokenizer
        self._stops = stops
        self._tokens = list(request.resumed)
        self._forced = list(request.forced)
        self._logprobs = [0.0] * len(request.resumed)

    def _text(self, length: int | None = None) -> str:
        return self._control.prefix + self._tokenizer.decode_continuation(self._tokens[:length])

    def _tokens_to_reach(self, characters: int) -> int:
        """The fewest tokens after which the text is at least this long."""
        lengths = range(len(self._tokens))
        return bisect_left(lengths, characters, key=lambda length: len(self._text(length)))

    def _thought(self) -> _Thought | None:
        text = self._text()
        opening = first_opening(text)
        if opening is None:
            return None
        form, opened_at = opening
        start = self._tokens_to_reach(opened_at)
        close = first_close(text, opened_at)
        if close is None:
            return _Thought(form=form, start=start)
        close_start = max(0, self._tokens_to_reach(close[0] + 1) - 1)
        return _Thought(
            form=form,
            start=start,
            close_start=close_start,
            close_end=self._tokens_to_reach(close[1]),
            before_close=text[len(self._text(close_start)) : close[0]],
        )

    def _forced_until(self) -> int:
        return self._forced[-1][1] if self._forced else 0

    def _force(self, text: str, *, at: int) -> None:
        """Forced tokens are never split by a pause, so only the rollout's room can cut them."""
        ids = _ids_before_a_word(text, self._tokenizer)[: self._control.room - at]
        self._tokens[at:] = ids
        self._logprobs[at:] = [0.0] * len(ids)
        self._forced.append((at, at + len(ids)))

    def _closing(self, form: ThinkingFormat, at: int) -> str:
        """What the model has not yet written of its way to end the thinking."""
        before = form.before_close
        after = form.after_close
        if form.closes in self._control.closing:
            before, _, after = self._control.closing.partition(form.closes)
        text = self._text(at)
        for length in range(len(form.closes) - 1, 1, -1):
            if text.endswith(form.closes[:length]):
                return form.closes[length:] + after
        if text.endswith(before):
            return form.closes + after
        return before + form.closes + after

    def _intervene(self, thought: _Thought) -> bool:
        """Apply the first control that is due, and say whether one was."""
        control = self._control
        deadline = control.room
        if control.budget is not None:
            deadline = min(deadline, thought.start + control.budget)

        if thought.close_end is not None and thought.close_end <= self._forced_until():
            return False  # the budget or the cue closed it
        if thought.close_end is not None and thought.close_end <= deadline:
            if len(self._forced) >= control.longer:
                return False
            assert thought.close_start is not None
            text = thought.before_close
            if not (self._text(thought.close_start) + text)[-1].isspace():
                text += " "
            self._force(text + WAIT, at=thought.close_start)
            return True

        at = max(deadline, self._forced_until())
        has_ended = self._finish() == "stop" and len(self._tokens) <= at
        if len(self._tokens) < at or at >= control.room or has_ended:
            return False
        self._force(self._closing(thought.form, at), at=at)
        return True

    def _finish(self) -> Finish | None:
        if not self._tokens:
            return None
        return self._stops.finish(self._tokens, 0, self._request.max_tokens)

    def _leg(self, thought: _Thought | None) -> Request:
        """It ends where the budget may run out."""
        request = self._request
        budget = self._control.budget
        max_tokens = request.max_tokens
        if budget is not None and thought is None and not self._tokens:
            max_tokens = min(max_tokens, budget + _OPENING_TOKENS)
        elif budget is not None and thought is not None and thought.close_end is None:
            max_tokens = min(max_tokens, thought.start + budget)
        # The dropped tokens used up the random numbers of their positions.
        seed = request.seed
        if self._forced:
            seed = seed_of(seed, "forced", len(self._forced))
        return replace(
            request,
            seed=seed,
            max_tokens=max_tokens,
            resumed=tuple(self._tokens),
            tag=self,
            thinking=None,
            forced=(),
        )

    def add(self, leg: Completion) -> None:
        self._tokens = list(leg.token_ids)
        self._logprobs += leg.logprobs

    def advance(self) -> Request | Completion:
        """The next leg, or the whole rollout if it has ended."""
        thought = self._thought()
        while thought is not None and self._intervene(thought):
            thought = self._thought()
        finish = self._finish()
        if finish is None:
            return self._leg(thought)
        logprobs: Sequence[float] = ()
        if self._request.logprobs:
            logprobs = self._logprobs[len(self._request.resumed) :]
        return Completion(
            request=self._request,
            token_ids=tuple(self._tokens),
            finish=finish,
            logprobs=tuple(logprobs),
            forced=tuple(self._forced),
        )


class _Legs(Iterator[Request]):
    """What the engine draws on: the legs of rollouts that have begun, and then new requests."""

    def __init__(self, requests: Iterable[Request], engine: Engine, sampling: Sampling) -> None:
        self.waiting: deque[Request] = deque()
        self.finished: deque[Completion] = deque()
        self._requests = iter(requests)
        self._engine = engine
        self._sampling = sampling
        self._stops: Stops | None = None

    def advance(self, rollout: _ControlledRollout) -> None:
        result = rollout.advance()
        if isinstance(result, Completion):
            self.finished.append(result)
        else:
            self.waiting.append(result)

    def __next__(self) -> Request:
        while not self.waiting:
            request = next(self._requests)
            if request.thinking is None:
                return request
            tokenizer = self._engine.tokenizer
            if self._stops is None:
                self._stops = Stops(tokenizer, self._engine.info.end_ids, self._sampling)
            self.advance(_ControlledRollout(request, tokenizer, self._stops))
        return self.waiting.popleft()


def sample_with_controls(
    engine: Engine, requests: Iterable[Request], sampling: Sampling
) -> Generator[Completion, None, None]:
    """`Engine.sample`, for requests that may have a `ThinkingControl`.

    A completion may pass its `max_tokens` by the tokens forced last, but never the control's room.
    """
    legs = _Legs(requests, engine, sampling)
    leg_sampling = replace(sampling, stop=sampling.stop + sampling.pause, pause=())
    while True:
        stream = iter(engine.sample(legs, leg_sampling))
        try:
            for completion in stream:
                rollout = completion.request.tag
                if isinstance(rollout, _ControlledRollout):
                    rollout.add(completion)
                    legs.advance(rollout)
                else:
                    yield completion
                while legs.finished:
                    yield legs.finished.popleft()
        finally:
            if isinstance(stream, Generator):
                stream.close()
        while legs.finished:
            yield legs.finished.popleft()
        if not legs.waiting:
            return
