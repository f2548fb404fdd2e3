"""A Flower `Grid` that calls a `ClientApp` directly: no Ray and no network."""

import copy
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import count
from types import SimpleNamespace
from typing import Any

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid

_RUN_ID = 1


class LocalGrid(Grid):
    """Runs one `ClientApp` as every node. `nodes` maps each node's id to its node config."""

    def __init__(
        self,
        app: ClientApp,
        nodes: Mapping[int, Mapping[str, Any]],
        run_config: Mapping[str, Any] | None = None,
    ) -> None:
        self._app = app
        self._message_ids = count()
        self._contexts = {
            node: Context(_RUN_ID, node, dict(config), RecordDict(), dict(run_config or {}))
            for node, config in nodes.items()
        }
        self._replies: dict[str, Message] = {}
        with suppress(ImportError):  # from Flower 1.38, Message() reads these private ids
            from flwr.supercore.task_identity import TaskIdentity

            TaskIdentity.run_id = _RUN_ID
            TaskIdentity.node_id = 1
            TaskIdentity.task_id = 1

    @property
    def run(self) -> Any:
        return SimpleNamespace(run_id=_RUN_ID)

    def set_run(self, run: Any) -> None:
        """There is only one run."""

    def get_node_ids(self) -> list[int]:
        return list(self._contexts)

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        replies = {str(next(self._message_ids)): self._deliver(message) for message in messages}
        self._replies |= replies
        return list(replies)

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return [self._replies.pop(message_id) for message_id in message_ids]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        return self.pull_messages(self.push_messages(messages))

    def _deliver(self, message: Message) -> Message:
        message = copy.deepcopy(message)  # strategies share one record among their messages
        try:
            return self._app(message, self._contexts[message.metadata.dst_node_id])
        except Exception as error:
            return Message(
                Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, repr(error)), reply_to=message
            )
