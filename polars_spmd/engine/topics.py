"""Lets several parts of the engine answer questions on one communicator."""

from collections.abc import Callable

from polars_spmd.collectives.asking import answer_questions, ask_others
from polars_spmd.collectives.communicator import Communicator, endpoint_of


class Topic:
    """Answers the questions that start with `name`, and passes on the rest."""

    def __init__(self, comm: Communicator, name: bytes, answer: Callable[[bytes], bytes]) -> None:
        self._comm = comm
        self._name = name
        otherwise = endpoint_of(comm).channel.questions.answer

        def route(question: bytes) -> bytes:
            if question.startswith(name):
                return answer(question.removeprefix(name))
            return otherwise(question) if otherwise else b""

        answer_questions(comm, route)

    def ask(self, question: bytes, *, patience: float) -> dict[int, bytes]:
        replies = ask_others(self._comm, self._name + question, patience=patience)
        return {rank: reply.payload for rank, reply in replies.items()}
