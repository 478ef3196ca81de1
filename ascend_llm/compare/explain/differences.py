"""Says how two models differ, without saying which is right.

The evidence is mirrored here: it expects what the tested checkpoint gives, and found the reference's value.
"""

from ascend_llm.compare.explain import rope
from ascend_llm.compare.explain.evidence import NORMS, Evidence, Mistakes
from ascend_llm.compare.explain.products import transpositions
from ascend_llm.models.stored import StoredModel


def differences(evidence: Evidence, stored: StoredModel) -> Mistakes:
    if (names := weight_names(evidence, stored)) and abs(gain := evidence.gain) > 1e-3:
        yield f"The tested {names} is {1 / gain:.4g} times the reference's.", gain * evidence.expected
    for name, output in transpositions(evidence, stored):
        yield f"The tested {name} is the reference's, transposed.", output
    if evidence.stage in rope.STAGES:
        rotation = rope.Rotation(evidence, stored)
        base = rotation.likeliest_base()
        words = f"The tested rope_theta is {rotation.base:,.0f}, and the reference's about {base:,.0f}."
        yield words, rotation.output(base=base)


def weight_names(evidence: Evidence, stored: StoredModel) -> str:
    """Of the tensors that compute the stage. Empty if it has none."""
    pieces, product = evidence.section.pieces(stored), evidence.product
    if evidence.stage in NORMS:
        return pieces.vectors[NORMS[evidence.stage][1]].name
    if product is None:
        return ""
    if product.role in pieces.experts:
        return f"{product.role} weights of the experts"
    matrix = pieces.matrices.get(product.role) or pieces.matrices["embedding"]  # a tied head
    return " and ".join(piece.name for piece in matrix.parts[product.parts])
