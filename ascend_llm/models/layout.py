"""All the pieces of a checkpoint that make up the decoder's weights on one rank."""

from collections.abc import Container, Hashable
from dataclasses import replace

from ascend_llm.checkpoint.formats.base import UNQUANTIZED, QuantConfig, QuantizedPiece
from ascend_llm.models.config import ModelConfig
from ascend_llm.models.names import TensorNames
from ascend_llm.models.pieces import ALL, MatrixPieces, Pieces, Rows, Slicer
from ascend_llm.models.rank import Rank


class Layout:
    def __init__(
        self,
        config: ModelConfig,
        names: TensorNames,
        stored: Container[str],
        rank: Rank,
        quant_config: QuantConfig = UNQUANTIZED,
    ) -> None:
        config.check_split(rank)
        self.config, self.names, self.rank = config, names, rank
        self._slicer = Slicer(names, config.hidden_size, rank, stored, quant_config)

    def kind_of_layer(self, index: int) -> Hashable:
        """Equal for layers that differ only in their values."""
        return self.config.blocks(index), self._slicer.quant_config.layer_key(self.names.layer.format(index))

    def ends(self) -> Pieces:
        """The embedding, the final norm and, unless it is the same matrix, the head."""
        config, names, rank, slicer = self.config, self.names, self.rank, self._slicer
        head = slicer.weight(names.head, ())
        pieces = slicer.norm("final_norm", names.final_norm, config.hidden_size, [head])
        embedding_module, head_module = names.embedding, names.head
        is_tied = config.tied_embeddings and not isinstance(head, QuantizedPiece)
        if is_tied:  # a tied pair may be saved under either name
            only_head = slicer.has(f"{names.head}.weight") and not slicer.has(f"{names.embedding}.weight")
            embedding_module = head_module = names.head if only_head else names.embedding
        pieces.matrices["embedding"] = self._embedding(slicer, embedding_module, config.vocab_size)
        if not is_tied or rank.world_size > 1:
            pieces.matrices["head"] = self._head(slicer, head_module)
        return pieces

    def _embedding(self, slicer: Slicer, module: str, tokens: int) -> MatrixPieces:
        """Ranks split it by its width, so that no rank has to test whose token it is."""
        size = self.config.hidden_size
        return MatrixPieces([slicer.tensor(f"{module}.weight", (tokens, size), ALL, self.rank.share(size))])

    def _head(self, slicer: Slicer, module: str) -> MatrixPieces:
        tokens = self.config.vocab_size
        return slicer.column_parallel(Rows(module, tokens, self.rank.share(tokens)))

    def layer(self, index: int) -> Pieces:
        """The weights of both blocks, and of the norm before each."""
        slicer = replace(self._slicer, prefix=self.names.layer.format(index))
        mixer, feed_forward = self.config.blocks(index)
        pieces = mixer.weights(slicer) | feed_forward.weights(slicer)
        for role, module, block in (
            ("attention_norm", self.names.attention_norm, mixer),
            ("ffn_norm", self.names.ffn_norm, feed_forward),
        ):
            readers = [piece for reader in block.input_roles for piece in pieces.parts_of(reader)]
            pieces |= slicer.norm(role, module, self.config.hidden_size, readers)
        return pieces
