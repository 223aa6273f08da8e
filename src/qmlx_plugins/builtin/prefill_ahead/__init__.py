"""Predicts a client's next requests from what it has sent before."""

from typing import Any

from qmlx_plugins import hookimpl
from qmlx_plugins.builtin.prefill_ahead.conversation import Conversation, copy_opening_message
from qmlx_plugins.builtin.prefill_ahead.learning import TurnObserver
from qmlx_plugins.builtin.prefill_ahead.predictors import Predictor
from qmlx_plugins.builtin.prefill_ahead.predictors.date_rollover import DateRolloverPredictor
from qmlx_plugins.builtin.prefill_ahead.predictors.learned_transform import (
    LearnedTransformPredictor,
)
from qmlx_plugins.builtin.prefill_ahead.predictors.next_turn import (
    NextTurnPredictor,
    learn_behavior,
)
from qmlx_plugins.builtin.prefill_ahead.predictors.sent_preamble import SentPreamblePredictor
from qmlx_plugins.builtin.prefill_ahead.profile import ProfileStore
from qmlx_plugins.config import Config
from qmlx_plugins.config.schema import StabilityConfig
from qmlx_plugins.types import Guess, Message, Request, Turn


class Plugin:
    def __init__(self) -> None:
        self._profiles, self._is_persistent = ProfileStore(None), False
        self._openings: dict[int, Message] = {}  # by the `id` of each open request
        self._create_predictors(StabilityConfig())

    @hookimpl
    def qmlx_config_changed(self, config: Config) -> None:
        if config.store.restore and not self._is_persistent:  # a change needs a restart
            self._profiles, self._is_persistent = ProfileStore(config.store.dir), True
        self._create_predictors(config.stability)

    @hookimpl(trylast=True)
    def qmlx_prepare_request(self, request: Request) -> None:
        if opening := copy_opening_message(request):
            self._openings[id(request)] = opening
        self._profiles.load_profile(request.client)  # here, off the generation thread

    @hookimpl
    def qmlx_turn_started(self, turn: Turn) -> None:
        profile, previous = self._profiles.get_profile(turn.request.client), turn.previous
        if turn.guessed is not None:
            profile.miss_count = 0 if turn.guessed else profile.miss_count + 1
        if previous and len(turn.request.messages) > len(previous.request.messages):
            behavior = learn_behavior(profile.behavior, previous, turn)
            profile.behavior = self._date_rollover.learn_behavior(behavior, previous, turn)

    @hookimpl
    def qmlx_turn_ended(self, turn: Turn) -> None:
        opening = self._openings.pop(id(turn.request), None)
        if turn.outcome not in ("finished", "interrupted") or not turn.chat.history:
            return
        profile = self._profiles.get_profile(turn.request.client)
        if self._is_persistent:  # a transformed prompt is kept on disk only
            TurnObserver(profile, turn, Conversation.from_turn(turn, opening)).observe_turn()
            selected = self._learned_transform.select_transforms(turn, profile)
            keys = {record.id: source.key for record, source in selected}
            profile.transforms = tuple(
                record.record_prediction(keys[record.id]) if record.id in keys else record
                for record in profile.transforms
            )
        self._profiles.save_profile(profile)

    @hookimpl
    def qmlx_predict_prompts(self, turn: Turn) -> list[Guess]:
        profile = self._profiles.get_profile(turn.request.client)
        return [
            prediction
            for each in self._predictors
            for prediction in each.predict_prompts(turn, profile)
        ]

    def list_transforms(self) -> list[dict[str, Any]]:
        """Return the transforms of the clients seen since the start, with no prompt text."""
        return [
            {
                "id": record.id,
                "client": profile.client.partition(" ")[0].rstrip("/"),
                "description": record.rule.description,
                "hits": record.hit_count,
                "misses": record.miss_count,
                "retired": record.is_retired,
            }
            for profile in self._profiles.list_profiles()
            for record in profile.transforms
        ]

    def _create_predictors(self, settings: StabilityConfig) -> None:
        self._date_rollover = DateRolloverPredictor(settings)
        self._learned_transform = LearnedTransformPredictor(settings)
        self._predictors: list[Predictor] = [
            NextTurnPredictor(),
            self._date_rollover,
            SentPreamblePredictor(),
            self._learned_transform,
        ]
