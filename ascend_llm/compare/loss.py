"""What a quantised model loses against its float one, a layer at a time, both in plain float32 on the host.

Smoothing rescales the norms' outputs, the values and the up projection. It leaves the stream, the branches
that join it and the logits as they were, so only those are compared.
"""

import math
import os

import torch

from ascend_llm.checkpoint.formats.base import format_name
from ascend_llm.checkpoint.shards import Piece
from ascend_llm.checkpoint.source import ModelSource
from ascend_llm.compare.judge import routing
from ascend_llm.compare.judge.metrics import TINY, logit_agreement, norm, relative_l2, rms, row_errors
from ascend_llm.compare.report.results import BlockLoss, HeadLoss, LayerLoss, Loss, Relation
from ascend_llm.compare.run.references import embedding_of, input_of, is_on_disk
from ascend_llm.compare.run.runner import PlainRunner
from ascend_llm.compare.run.tested import ModelUnderTest
from ascend_llm.compare.run.workload import Workload
from ascend_llm.compare.stages import EXPERT_IDS, Architecture, Taps
from ascend_llm.errors import InvalidInputError
from ascend_llm.models.blocks.block import Block
from ascend_llm.models.decoder import Hidden
from ascend_llm.models.stored import StoredModel
from ascend_llm.models.weights import StoredExperts
from ascend_llm.runtime.layerwise import HEAD, with_progress

SAMPLED_ROWS = 64
STORAGE_ERROR = 1e-2  # more than a change between 16-bit dtypes gives
UNLIKE = 0.7  # a relative error; that of two unrelated vectors of one size is 1.41
# What the report calls the parts of a weight. Any other weight goes by its role.
PROJECTION_NAMES = {"qkv": ("q", "k", "v"), "output": ("o",), "gate_up": ("gate", "up")}
RELATIONS = {
    "altered": "The embeddings differ by {:.1%}, and quantisation leaves them alone. The float model is "
    "another version, such as a fine-tune, and that difference counts as loss here.",
    "rotated": "The quantised model's stream is rotated, as by QuaRot, so its layers cannot be compared with "
    "the float model's. The logits can.",
    "unrelated": "The embeddings are unrelated, so the quantised model was not made from this float one, and "
    "no layers are ranked.",
}


def open_float_model(name: str | os.PathLike[str], model: ModelUnderTest) -> StoredModel:
    """Fetches and checks the shards that `measure` needs."""
    if not model.is_quantized:
        raise InvalidInputError(
            f"{model.name} is not quantised, so it has no loss to rank. Give that model first, and the "
            "one that it was made from as --float."
        )
    stored = StoredModel(ModelSource.find(name))
    if stored.is_quantized:
        raise InvalidInputError(f"--float needs a float model, and {name} is quantised.")
    if differences := Architecture.of(stored.config).differences(model.architecture):
        raise InvalidInputError(
            f"{name} has other shapes than {model.name} ({differences:.200}). Give the float model that "
            "it was made from."
        )
    stored.check(None if model.layer is None else [model.layer])
    return stored


def measure(model: ModelUnderTest, original: StoredModel, name: str, tokens: tuple[int, ...]) -> Loss:
    """name: of the float model, `original`."""
    workload = Workload(tokens)
    relation, distance = _relation(model.stored, original)
    notes = [RELATIONS[relation].format(distance)] if relation in RELATIONS else []
    if settings := _other_settings(model.stored, original):
        notes.append(f"The two configs differ in {', '.join(settings)}, which counts as loss here.")
    same_basis, is_whole = relation in ("same", "altered"), model.layer is None
    quantized, exact = PlainRunner(model.stored, workload), PlainRunner(original, workload)
    layers, head, logits = [], None, None
    if model.layer is not None and same_basis:
        exact.hidden = input_of(model.layer, original, workload, notes)
    for section in with_progress("Measuring the loss", model.sections if is_whole or same_basis else []):
        quantized.load(section)
        exact.load(section)
        hidden, expected = exact.hidden, exact.advance()
        own = quantized.advance() if is_whole else None
        if section.layer is not None and same_basis:
            layers.append(_layer_loss(quantized, section.layer, hidden, expected, own))
        elif section == HEAD and own:
            logits = logit_agreement(own["logits"], expected["logits"])
            if same_basis:
                matrix = model.stored.layout.ends().matrices.get("head")
                isolated = logit_agreement(quantized.run(hidden)["logits"], expected["logits"])
                head = HeadLoss({"head": _format(matrix.parts[0]) if matrix else "float"}, isolated)
    if layers and all(block.isolated > UNLIKE for layer in layers for block in layer.blocks):
        relation = "unrelated"
        notes.append(
            "All blocks' outputs are unlike the float model's, which int8 hardly explains. The stream may "
            "be rotated, as by QuaRot, the export broken, or the float model another one."
        )
    layers.sort(key=lambda layer: -math.inf if math.isnan(layer.isolated) else -layer.isolated)
    return Loss(name, len(tokens), relation, notes, layers, head, logits)


def _layer_loss(
    runner: PlainRunner, index: int, hidden: Hidden | None, expected: Taps, own: Taps | None
) -> LayerLoss:
    """hidden, expected: of the float model. own: the quantised model's taps on its own stream."""
    config, is_moe = runner.stored.config, EXPERT_IDS in expected
    # A near-tie in the routing changes a token far more than int8 does, and would rank layers by chance.
    replay = {EXPERT_IDS: expected[EXPERT_IDS]} if is_moe else {}
    whole = runner.run(hidden, replay)
    by_block = runner.run(hidden, replay | {"ffn_input": expected["ffn_input"]})

    def error(taps: Taps, stage: str) -> float:
        return rms(row_errors(stage, taps[stage], expected[stage]))

    def block_loss(name: str, block: Block, stream: str) -> BlockLoss:
        branch = f"{block.name}.out"
        added = config.residual_scale * norm(by_block[branch] - expected[branch], 1)
        return BlockLoss(
            name,
            _formats(runner.stored, index, block),
            isolated=error(by_block, branch),
            of_stream=rms(added / (norm(expected[stream], 1) + TINY)),
            accumulated=error(own, branch) if own else None,
        )

    mixer, feed_forward = config.blocks(index)
    blocks = [block_loss("attention", mixer, "ffn_input"), block_loss("feed_forward", feed_forward, "output")]
    rerouted = int(routing.differs(own[EXPERT_IDS], expected[EXPERT_IDS]).sum()) if own and is_moe else None
    errors = row_errors("output", whole["output"], expected["output"])
    return LayerLoss(
        index,
        isolated=rms(errors),
        worst_token=int(errors.argmax()),
        worst_error=float(errors.max()),
        accumulated=error(own, "output") if own else None,
        rerouted=rerouted,
        blocks=blocks,
    )


def _formats(stored: StoredModel, index: int, block: Block) -> dict[str, str]:
    """Of each of the block's projections."""
    pieces, formats = stored.layout.layer(index), {}
    products = [spec.product for spec in block.taps(stored.config.hidden_size).values() if spec.product]
    for _, role, _ in products:
        stack = pieces.experts.get(role)
        is_widened = stack and StoredExperts(stored.shards, stack).is_widened
        for name, piece in zip(PROJECTION_NAMES.get(role, [role]), pieces.parts_of(role), strict=False):
            formats[name] = "widened" if is_widened else _format(piece)
    return formats


def _format(piece: Piece) -> str:
    """The report has short names for the two forms of W8A8."""
    return format_name(piece).removeprefix("w8a8_")


def _relation(quantized: StoredModel, original: StoredModel) -> tuple[Relation, float]:
    """Also returns the relative error between the embeddings. A rotation keeps their rows' inner products."""
    if not all(is_on_disk(stored.shards, [embedding_of(stored)]) for stored in (quantized, original)):
        return "same", 0.0  # unless the layer's outputs say otherwise
    rows = torch.linspace(0, original.config.vocab_size - 1, SAMPLED_ROWS).long().unique()
    own, other = (stored.shards.read(embedding_of(stored))[rows].float() for stored in (quantized, original))
    if (distance := relative_l2(own, other)) <= STORAGE_ERROR:
        return "same", distance
    if relative_l2(own @ own.T, other @ other.T) <= STORAGE_ERROR:
        return "rotated", distance
    return "altered" if distance < UNLIKE else "unrelated", distance


def _other_settings(quantized: StoredModel, original: StoredModel) -> list[str]:
    """Exporters untie the head and add biases, which changes no result."""
    own, other = quantized.config, original.config
    names = ("norm_epsilon", "attention_scale", "embedding_scale", "residual_scale", "logits_divisor", "moe")
    found = [name for name in names if getattr(own, name) != getattr(other, name)]
    return found if (own.rope.cos_sin([1]) == other.rope.cos_sin([1])).all() else [*found, "RoPE"]
