"""Greedy lookahead decoding from logits alone, with the outputs of TensorRT-LLM's lookahead layer.

It is for porting that layer, or for testing a device kernel against it. The engine uses the same drafter and
tree without these padded buffers.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ascend_llm.errors import InvalidInputError, check_integer, quote
from ascend_llm.lookahead.config import LookaheadConfig
from ascend_llm.lookahead.jacobi import JacobiDrafter
from ascend_llm.lookahead.tree import ROOT, DraftTree
from ascend_llm.ops import pack_mask

_INT32_MAX = 2**31 - 1
_LOGIT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass(frozen=True)
class LookaheadOutputs:
    """int32 CPU tensors that the layer updates in place. T is its `max_tokens_per_step` and N its `ngram`.

    A step's tokens are the root (the last emitted token) and then the draft, depth first: a token's parent
    is the closest earlier token whose offset is one less. Padding holds token 0 at offset 0, and sees only
    the root.

    To compact a KV cache after a step that began at sequence length L and accepted `path`, copy entry
    `L + path[k]` to `L + k` for ascending k, and keep `L + len(path)` entries.
    """

    # The text so far, by slot.
    output_ids: Tensor  # [slots, 1, max_length + T], prompt included
    sequence_lengths: Tensor  # [slots]
    # The slot's last step.
    num_new_tokens: Tensor  # [slots]
    new_tokens: Tensor  # [T, slots, 1]
    prev_draft_lengths: Tensor  # [slots]
    # The slot's next step.
    next_draft_tokens: Tensor  # [slots, T - 1], without the root
    next_draft_lengths: Tensor  # [slots]
    generation_lengths: Tensor  # [slots], with the root
    position_offsets: Tensor  # [slots, T]
    position_ids: Tensor  # [slots, T]
    packed_masks: Tensor  # [slots, T, mask_words]; row i sees column j if word j // 32 has bit j % 32
    # The last batch. Position b accepted the draft indices paths_offsets[cumsum[b] : cumsum[b + 1]].
    num_new_tokens_cumsum: Tensor  # [slots + 1]; sums accepted tokens, one fewer a request than were emitted
    paths_offsets: Tensor  # [slots * (N - 1)]

    @classmethod
    def allocate(cls, config: LookaheadConfig, slots: int, max_length: int) -> "LookaheadOutputs":
        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int32, device="cpu")

        step_tokens = config.max_tokens_per_step
        return cls(
            output_ids=zeros(slots, 1, max_length + step_tokens),
            sequence_lengths=zeros(slots),
            num_new_tokens=zeros(slots),
            new_tokens=zeros(step_tokens, slots, 1),
            prev_draft_lengths=zeros(slots),
            next_draft_tokens=zeros(slots, config.max_draft_len),
            next_draft_lengths=zeros(slots),
            generation_lengths=zeros(slots),
            position_offsets=zeros(slots, step_tokens),
            position_ids=zeros(slots, step_tokens),
            packed_masks=zeros(slots, step_tokens, config.mask_words),
            num_new_tokens_cumsum=zeros(slots + 1),
            paths_offsets=zeros(slots * config.max_accepted_draft_len),
        )


@dataclass
class _Request:
    drafter: JacobiDrafter
    end_tokens: tuple[int, ...]
    length: int
    tree: DraftTree  # the next step
    order: list[int]  # the tree's node at each index of that step


class LookaheadLayer:
    """Verifies each slot's draft against a model's logits, and lays out the slot's next step.

    `config` is the most that any request may ask for. The layer marks nothing as finished: the caller stops
    stepping a slot that ends in its end token or is long enough, and may then set it up again.
    A call that raises InvalidInputError has changed nothing.
    """

    def __init__(self, config: LookaheadConfig, num_slots: int, max_length: int = 512) -> None:
        self.config = _check_config(config)
        self.num_slots = check_integer("num_slots", num_slots, low=1)
        self.max_length = check_integer("max_length", max_length, low=1)
        self.outputs = LookaheadOutputs.allocate(config, self.num_slots, self.max_length)
        # Views of the same memory: a small write costs a tenth as much through numpy.
        self._arrays = {
            field.name: getattr(self.outputs, field.name).numpy() for field in fields(self.outputs)
        }
        self._requests: dict[int, _Request] = {}

    def setup(
        self,
        slots: Sequence[int],
        prompts: Sequence[Sequence[int]],
        configs: LookaheadConfig | Sequence[LookaheadConfig] | None = None,
        end_tokens: int | Sequence[int | None] | None = None,
        seeds: int | Sequence[int] = 0,
    ) -> LookaheadOutputs:
        """Start a request in each slot, replacing what was there. Its first step is the root alone.

        A prompt ends with the first generated token. `configs` (the layer's by default), `end_tokens` and
        `seeds` each take one value for all these requests, or one for each.
        """
        slots = self._check_slots(slots)
        count = len(slots)
        requests = zip(
            _as_list("prompts", prompts, count),
            _one_each("configs", self.config if configs is None else configs, count),
            _one_each("end_tokens", end_tokens, count),
            _one_each("seeds", seeds, count),
            strict=True,
        )
        checked = [self._check_request(*request) for request in requests]

        for slot, (prompt, config, ends, seed) in zip(slots, checked, strict=True):
            request = _Request(JacobiDrafter(config, prompt, seed), ends, 0, DraftTree(prompt[-1]), [ROOT])
            self._requests[slot] = request
            self._arrays["output_ids"][slot] = 0
            self._append_text(slot, prompt)
            self._write_last_step(slot, emitted=[], draft_length=0)
        self._write_next_steps(slots)
        return self.outputs

    def step(self, slots: Sequence[int], logits: Tensor) -> LookaheadOutputs:
        """logits: [len(slots), T, vocab], in the order of `slots`. Padding rows are ignored."""
        slots = self._check_slots(slots)
        for slot in slots:
            self._check_can_step(slot)
        predictions = self._checked_argmax(slots, logits)

        paths = [self._step_slot(slot, argmax) for slot, argmax in zip(slots, predictions, strict=True)]
        self._write_paths(paths)
        self._write_next_steps(slots)
        return self.outputs

    def _step_slot(self, slot: int, argmax_by_index: list[int]) -> list[int]:
        """Verify one draft and build the next. Returns the accepted indices in the draft."""
        request = self._requests[slot]
        drafter, tree, order = request.drafter, request.tree, request.order
        argmax = [0] * len(order)
        for node, token in zip(order, argmax_by_index, strict=True):
            argmax[node] = token

        # The window's chain can be deeper than an n-gram, and the outputs have room for only one.
        accepted = tree.verify(argmax, request.end_tokens, drafter.config.max_accepted_draft_len)
        emitted = [argmax[node] for node in (ROOT, *accepted)]
        drafter.advance_window(tree, argmax)
        drafter.feed(emitted)
        self._append_text(slot, emitted)
        self._write_last_step(slot, emitted, draft_length=len(order) - 1)

        request.tree = DraftTree(drafter.root_token)
        drafter.add_window(request.tree)
        drafter.add_candidates(request.tree)
        request.order = request.tree.depth_first_order()
        return [order.index(node) - 1 for node in accepted]

    def _append_text(self, slot: int, tokens: list[int]) -> None:
        request = self._requests[slot]
        self._arrays["output_ids"][slot, 0, request.length : request.length + len(tokens)] = tokens
        request.length += len(tokens)
        self._arrays["sequence_lengths"][slot] = request.length

    def _write_last_step(self, slot: int, emitted: list[int], draft_length: int) -> None:
        self._arrays["num_new_tokens"][slot] = len(emitted)
        self._arrays["prev_draft_lengths"][slot] = draft_length
        _write_padded(self._arrays["new_tokens"][:, slot, 0], emitted)

    def _write_paths(self, paths: list[list[int]]) -> None:
        joined: list[int] = []
        cumsum = [0]
        for path in paths:
            joined += path
            cumsum.append(len(joined))
        _write_padded(self._arrays["paths_offsets"], joined)
        _write_padded(self._arrays["num_new_tokens_cumsum"], cumsum, padding=len(joined))

    def _write_next_steps(self, slots: list[int]) -> None:
        arrays, step_tokens = self._arrays, self.config.max_tokens_per_step
        masks = np.zeros((len(slots), step_tokens, step_tokens), dtype=np.bool_)
        masks[:, :, ROOT] = True  # a softmax over a padding row that saw nothing would give NaN
        for mask, slot in zip(masks, slots, strict=True):
            request = self._requests[slot]
            tree, order, size = request.tree, request.order, len(request.order)
            arrays["generation_lengths"][slot] = size
            arrays["next_draft_lengths"][slot] = size - 1
            _write_padded(arrays["next_draft_tokens"][slot], [tree.tokens[node] for node in order[1:]])
            _write_padded(arrays["position_offsets"][slot], [tree.offsets[node] for node in order])
            arrays["position_ids"][slot] = arrays["position_offsets"][slot] + (request.length - 1)
            nodes = np.array(order)
            mask[:size, :size] = tree.mask().take(nodes, axis=0).take(nodes, axis=1)
        if slots:
            arrays["packed_masks"][slots] = pack_mask(torch.from_numpy(masks)).numpy()

    def _check_slots(self, slots: object) -> list[int]:
        checked = [check_integer("A slot", slot, 0, self.num_slots - 1) for slot in _as_list("slots", slots)]
        if len(set(checked)) < len(checked):
            raise InvalidInputError(f"slots {checked} names a slot twice. List each slot once.")
        return checked

    def _check_request(
        self, prompt: object, config: object, end_token: object, seed: object
    ) -> tuple[list[int], LookaheadConfig, tuple[int, ...], int]:
        tokens = [_check_token("A prompt token", token) for token in _as_list("A prompt", prompt)]
        if not 1 <= len(tokens) <= self.max_length:
            raise InvalidInputError(
                f"A prompt has {len(tokens)} tokens. Give from 1 to max_length={self.max_length}."
            )
        config = _check_config(config)
        config.check_fits(self.config)
        end_tokens = () if end_token is None else (_check_token("An end token", end_token),)
        return tokens, config, end_tokens, check_integer("A seed", seed)

    def _check_can_step(self, slot: int) -> None:
        if slot not in self._requests:
            raise InvalidInputError(f"Slot {slot} holds no request. Call setup for it before step.")
        if (length := self._requests[slot].length) > self.max_length:
            raise InvalidInputError(
                f"Slot {slot} holds {length} tokens, more than max_length={self.max_length}. "
                "Stop stepping it, or create the layer with a larger max_length."
            )

    def _checked_argmax(self, slots: list[int], logits: object) -> list[list[int]]:
        """For each slot, the likeliest token after each token of its step."""
        if not isinstance(logits, Tensor) or logits.dtype not in _LOGIT_DTYPES:
            found = logits.dtype if isinstance(logits, Tensor) else type(logits).__name__
            raise InvalidInputError(f"logits must be a torch tensor of 16, 32 or 64-bit floats, got {found}.")
        batch, step_tokens = len(slots), self.config.max_tokens_per_step
        if logits.ndim != 3 or logits.shape[:2] != (batch, step_tokens) or logits.shape[2] == 0:
            raise InvalidInputError(
                f"logits has shape {list(logits.shape)}, but must be [{batch}, {step_tokens}, vocab]. "
                f"Give one entry for each listed slot, padded to {step_tokens} rows."
            )
        maxima, argmax = logits.max(dim=-1)  # [batch, T]; a NaN anywhere in a row becomes its maximum
        predictions = []
        for slot, slot_maxima, slot_argmax in zip(slots, maxima.tolist(), argmax.tolist(), strict=True):
            size = len(self._requests[slot].order)
            if any(map(math.isnan, slot_maxima[:size])):
                raise InvalidInputError(
                    f"The logits of slot {slot} hold NaN in their first {size} rows, which are not padding. "
                    "Check the model's output and the mask it was given."
                )
            predictions.append(slot_argmax[:size])
        return predictions


def _write_padded(row: NDArray[np.int32], values: list[int], padding: int = 0) -> None:
    row.fill(padding)
    row[: len(values)] = values


def _check_config(config: object) -> LookaheadConfig:
    if not isinstance(config, LookaheadConfig):
        raise InvalidInputError(f"Expected a LookaheadConfig(window, ngram, guesses), got {quote(config)}.")
    return config


def _check_token(name: str, token: object) -> int:
    return check_integer(name, token, 0, _INT32_MAX)


def _from_array(value: object) -> object:
    return value.tolist() if isinstance(value, Tensor | np.ndarray) else value


def _as_list(name: str, values: object, count: int | None = None) -> list[object]:
    values = _from_array(values)
    if not isinstance(values, Sequence) or isinstance(values, str):
        raise InvalidInputError(f"{name} must be a list, got {quote(values)}.")
    if count is not None and len(values) != count:
        raise InvalidInputError(
            f"{name} has {len(values)} entries for {count} slots. Give one for each slot."
        )
    return list(values)


def _one_each(name: str, values: object, count: int) -> list[object]:
    values = _from_array(values)
    return _as_list(name, values, count) if isinstance(values, Sequence) else [values] * count
