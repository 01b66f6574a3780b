"""The calls that models and sessions have in common."""

import abc
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import TYPE_CHECKING

from .._text.messages import Message, check_messages
from .._text.prompts import Prompt, Prompter
from .completion import Completion
from .events import Event, Piece
from .generation import Generation, Options
from .reply import Reply
from .scheduler import Scheduler
from .turns import Caller

if TYPE_CHECKING:
    from typing_extensions import Unpack

Events = Generator[Event, None, None]


class Stream(Iterator[str]):
    """A reply's text, piece by piece. The model runs only while the next piece is asked for."""

    def __init__(self, generation: Generation, events: Events) -> None:
        self._generation = generation
        self._events = events

    def __next__(self) -> str:
        for event in self._events:
            if isinstance(event, Piece):
                return event.text
        raise StopIteration

    def events(self) -> Iterator[Event]:
        """In place of the pieces alone: also reasoning, content, calls and log-probabilities."""
        return self._events

    @property
    def reply(self) -> Reply:
        """The reply so far. Until it is complete, its `finish_reason` is "cancelled"."""
        return self._generation.reply_as_read()

    def close(self) -> None:
        """Gives up the rest."""
        self._events.close()

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class TextSource(abc.ABC):
    """Generation, for both a model and a session. Only what earlier calls lacked is evaluated."""

    def __init__(
        self, prompter: Prompter, defaults: dict[str, float], scheduler: Scheduler
    ) -> None:
        self._prompter = prompter
        self._defaults = defaults
        self._scheduler = scheduler

    @property
    @abc.abstractmethod
    def n_ctx(self) -> int:
        """How many tokens a prompt and its reply may have together."""

    def stream(self, prompt: Prompt, **options: "Unpack[Options]") -> Stream:
        """Continues a text, token ids or a list of messages, yielding whole characters."""
        generation = self._generation(prompt, options)
        return Stream(generation, self._events(generation))

    def generate(self, prompt: Prompt, **options: "Unpack[Options]") -> Reply:
        """Continues a text, token ids or a list of messages."""
        generation = self._generation(prompt, options)
        generation.is_watched = False
        self._in_turn(lambda: self._scheduler.finish(self._completion(generation)))
        return generation.reply()

    def chat(self, messages: Sequence[Message], **options: "Unpack[Options]") -> Reply:
        """The assistant's next message, through the file's chat template."""
        return self.generate(check_messages(messages), **options)

    def _generation(self, prompt: Prompt, options: Options) -> Generation:
        return Generation(self._prompter, self._defaults, prompt, options, self.n_ctx)

    def _events(self, generation: Generation) -> Events:
        # No lock is held across a yield: a stream may be dropped, or move to another thread.
        caller, events = Caller(), generation.events
        request = self._completion(generation)

        def advance() -> None:
            self._scheduler.run(caller, lambda _: bool(events or request.is_done or request.error))

        try:
            self._scheduler.submit(request, caller)
            while not (request.is_done or request.error):
                self._in_turn(advance)
                while events:
                    yield events.popleft()
            if request.error:
                raise request.error
        finally:
            request.cancel()

    @abc.abstractmethod
    def _completion(self, generation: Generation) -> Completion: ...

    def _in_turn(self, work: Callable[[], None]) -> None:
        """A session's calls take turns."""
        work()
