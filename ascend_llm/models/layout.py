"""Which pieces of which stored tensors make up each of the decoder's weights, on one rank."""

from collections.abc import Container, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from ascend_llm.checkpoint.formats.modelslim import Description, Int8Piece, NormPiece
from ascend_llm.checkpoint.shards import Piece
from ascend_llm.errors import InvalidInputError
from ascend_llm.models.config import ModelConfig, MoeConfig
from ascend_llm.models.families.family import TensorNames

ALL = slice(None)


@dataclass(frozen=True)
class Rank:
    """A share of a split: some heads, part of the width of every MLP, and either part of the width of every
    expert or, with `splits_experts`, some experts whole."""

    index: int = 0
    world_size: int = 1
    splits_experts: bool = False

    def share(self, size: int) -> slice:
        return slice(self.index * size // self.world_size, (self.index + 1) * size // self.world_size)

    def heads(self, count: int) -> range:
        """With fewer heads than ranks, neighbouring ranks hold the same one."""
        first = self.index * count // self.world_size
        return range(first, first + max(1, count // self.world_size))

    def experts(self, moe: MoeConfig) -> range | None:
        """None if it has a part of every expert."""
        return (
            range(moe.num_experts)[self.share(moe.num_experts)]
            if self.splits_experts and self.world_size > 1
            else None
        )

    def expert_width(self, moe: MoeConfig) -> slice:
        return slice(0, moe.expert_size) if self.splits_experts else self.share(moe.expert_size)

    def legal_sizes(self, config: ModelConfig) -> list[int]:
        heads, kv_heads, shapes = config.num_heads, config.num_kv_heads, config.operator_shapes()
        divided = (shapes.mlp_size, shapes.experts if self.splits_experts else shapes.expert_size)
        most = min(size for size in (heads, *divided) if size)
        return [n for n in range(1, most + 1) if heads % n == 0 and (kv_heads % n == 0 or n % kv_heads == 0)]

    def check(self, config: ModelConfig) -> None:
        if self.splits_experts and not config.operator_shapes().experts:
            raise InvalidInputError("This model has no experts. Drop enable_expert_parallel.")
        if self.world_size > 1 and self.world_size not in (sizes := self.legal_sizes(config)):
            experts = f" and {config.moe.num_experts} experts" if config.moe and self.splits_experts else ""
            raise InvalidInputError(
                f"Cannot split {config.num_heads} query heads and {config.num_kv_heads} KV heads{experts} "
                f"over {self.world_size} ranks. Use one of {sizes}."
            )


@dataclass(frozen=True)
class MatrixPieces:
    parts: list[Piece]  # [out, in] each, to be joined along `out`
    biases: list[Piece | None] = field(default_factory=list)  # none, or an entry for each part


@dataclass
class Pieces:
    """Weights by role, in the three forms that a backend loads."""

    vectors: dict[str, Piece] = field(default_factory=dict)
    matrices: dict[str, MatrixPieces] = field(default_factory=dict)
    experts: dict[str, list[list[Piece]]] = field(default_factory=dict)

    def __iter__(self) -> Iterator[Piece]:
        yield from self.vectors.values()
        for matrix in self.matrices.values():
            yield from (*matrix.parts, *filter(None, matrix.biases))
        for stack in self.experts.values():
            yield from (piece for parts in stack for piece in parts)


def is_uniform(stack: list[list[Piece]]) -> bool:
    """Whether all the experts' parts are float, or all dynamic, or all static."""
    kinds = {piece.static if isinstance(piece, Int8Piece) else None for parts in stack for piece in parts}
    return len(kinds) == 1


class Layout:
    def __init__(
        self,
        config: ModelConfig,
        names: TensorNames,
        stored: Container[str],
        rank: Rank,
        description: Description | None = None,
    ) -> None:
        rank.check(config)
        self.config, self.names, self.rank = config, names, rank
        self._stored, self._description = stored, description

    def kind_of_layer(self, index: int) -> Hashable:
        """Equal for layers that differ only in their values."""
        types = self._description.types_under(self.names.layer.format(index)) if self._description else None
        return self.config.moe_in(index) is None, types

    def ends(self) -> Pieces:
        """The embedding, the final norm and, unless it is the same matrix, the head."""
        config, names = self.config, self.names
        head = self._weight(names.head, ())
        pieces = Pieces(self._norm("final_norm", names.final_norm, config.hidden_size, [head]))
        tables = {"embedding": names.embedding, "head": names.head}
        is_tied = config.tied_embeddings and not isinstance(head, Int8Piece)
        if is_tied:  # a tied pair may be saved under either name
            saved = names.head if f"{names.embedding}.weight" not in self._stored else names.embedding
            tables = dict.fromkeys(tables, saved if f"{saved}.weight" in self._stored else names.embedding)
        # Ranks split the embedding by its width, so that no rank has to test whose token it is.
        shape, columns = (config.vocab_size, config.hidden_size), self.rank.share(config.hidden_size)
        pieces.matrices["embedding"] = MatrixPieces(
            [Piece(f"{tables['embedding']}.weight", shape, (ALL, columns))]
        )
        if not is_tied or self.rank.world_size > 1:
            pieces.matrices["head"] = self._by_rows(
                [(tables["head"], config.vocab_size, self.rank.share(config.vocab_size))]
            )
        return pieces

    def layer(self, index: int) -> Pieces:
        config, names = self.config, self.names
        prefix = names.layer.format(index)
        pieces = Pieces()
        query = self._head_rows(config.num_heads)
        pieces.matrices["qkv"] = self._by_rows(self._qkv_modules(prefix), config.qkv_bias)
        pieces.matrices["output"] = self._by_columns(prefix + names.output, *query, config.output_bias)

        if moe := config.moe_in(index):
            self._add_experts(pieces, prefix, moe)
            readers = pieces.matrices["router"].parts + [p for ps in pieces.experts["gate_up"] for p in ps]
        else:
            mlp = self._mlp(
                prefix + names.gate, prefix + names.up, prefix + names.down, config.mlp_size, config.mlp_bias
            )
            pieces.matrices["gate_up"], pieces.matrices["down"] = mlp
            readers = mlp[0].parts

        for role, parts in {"attention_norm": pieces.matrices["qkv"].parts, "ffn_norm": readers}.items():
            pieces.vectors |= self._norm(role, prefix + getattr(names, role), config.hidden_size, parts)
        for role in ("query_norm", "key_norm") if config.qk_norm else ():
            pieces.vectors |= self._norm(role, prefix + getattr(names, role), config.head_size)
        return pieces

    def _norm(self, role: str, module: str, size: int, readers: Sequence[Piece] = ()) -> dict[str, Piece]:
        """`readers` are the projections of its output. Smoothing can give a norm a bias."""
        vectors = {role: Piece(f"{module}.weight", (size,))}
        if self._description and f"{module}.module.weight" in self._stored:
            is_int8 = {isinstance(reader, Int8Piece) for reader in readers}
            has_both, twin = f"{module}.weight" in self._stored, f"{module}.module"
            if any(is_int8) or not has_both:
                module, twin = twin, module
            serves_both = has_both and len(is_int8) > 1
            vectors[role] = NormPiece(f"{module}.weight", (size,), twin=twin, serves_both=serves_both)
        if self._description and f"{module}.bias" in self._stored:
            vectors[f"{role}_bias"] = Piece(f"{module}.bias", (size,))
        return vectors

    def _weight(self, module: str, shape: tuple[int, ...], *index: slice) -> Piece:
        if self._description:
            return self._description.piece(module, shape, index)
        return Piece(f"{module}.weight", shape, index)

    def _bias(self, weight: Piece, declared: bool | None) -> Piece | None:
        """Smoothing can also give a projection a bias, unless `declared` is None."""
        name = weight.name.removesuffix("weight") + "bias"
        if isinstance(weight, Int8Piece) and weight.static:  # its integer bias includes this one
            return None
        if declared or (declared is not None and self._description and name in self._stored):
            return Piece(name, weight.shape[:1], weight.index[:1])
        return None

    def _qkv_modules(self, prefix: str) -> list[tuple[str, int, slice]]:
        config, names = self.config, self.names
        parts = [self._head_rows(n) for n in (config.num_heads, config.num_kv_heads, config.num_kv_heads)]
        if names.fused_qkv is None:
            modules = (names.query, names.key, names.value)
            return [(prefix + name, *part) for name, part in zip(modules, parts, strict=True)]
        *starts, total = accumulate((size for size, _ in parts), initial=0)
        return [
            (prefix + names.fused_qkv, total, slice(start + rows.start, start + rows.stop))
            for start, (_, rows) in zip(starts, parts, strict=True)
        ]

    def _add_experts(self, pieces: Pieces, prefix: str, moe: MoeConfig) -> None:
        names, hidden, count, size = self.names, self.config.hidden_size, moe.num_experts, moe.expert_size
        stored = (
            f
            for f in names.fused_experts
            if prefix + f.gate_up in self._stored or prefix + f.down in self._stored
        )
        fused = next(stored, None)
        router = fused.router.removesuffix(".weight") if fused else names.router
        pieces.matrices["router"] = self._by_rows([(prefix + router, count, ALL)])
        gate_up, down = pieces.experts.setdefault("gate_up", []), pieces.experts.setdefault("down", [])
        share = self.rank.expert_width(moe)
        for expert in self.rank.experts(moe) or range(count):
            if fused:
                halves = (share, slice(size + share.start, size + share.stop))
                gate_up.append(
                    [
                        Piece(prefix + fused.gate_up, (count, 2 * size, hidden), (expert, rows))
                        for rows in halves
                    ]
                )
                down.append([Piece(prefix + fused.down, (count, hidden, size), (expert, ALL, share))])
            else:
                gate, up, out = (
                    prefix + name.format(expert)
                    for name in (names.expert_gate, names.expert_up, names.expert_down)
                )
                first, second = self._mlp(gate, up, out, size, None, share)
                gate_up.append(first.parts)
                down.append(second.parts)

    def _mlp(
        self, gate: str, up: str, down: str, size: int, bias: bool | None, share: slice | None = None
    ) -> tuple[MatrixPieces, MatrixPieces]:
        share = share or self.rank.share(size)
        return self._by_rows([(gate, size, share), (up, size, share)], bias), self._by_columns(
            down, size, share, bias
        )

    def _head_rows(self, heads: int) -> tuple[int, slice]:
        own, size = self.rank.heads(heads), self.config.head_size
        return heads * size, slice(own.start * size, own.stop * size)

    def _by_rows(self, modules: list[tuple[str, int, slice]], bias: bool | None = False) -> MatrixPieces:
        """Projections from the hidden state, each given as its name, its outputs and this rank's share."""
        parts = [self._weight(name, (size, self.config.hidden_size), rows) for name, size, rows in modules]
        return MatrixPieces(parts, [self._bias(part, bias) for part in parts])

    def _by_columns(self, name: str, size: int, columns: slice, bias: bool | None) -> MatrixPieces:
        """A projection back to the hidden state. The ranks' results are summed, so only one adds the bias."""
        weight = self._weight(name, (self.config.hidden_size, size), ALL, columns)
        return MatrixPieces([weight], [self._bias(weight, bias) if self.rank.index == 0 else None])
