"""TensorRT-LLM's lookahead layer test, with the checks it lacks: exact masks, paths, and a real gain."""

import itertools
from collections import Counter, deque
from random import Random

import pytest
import torch

from ascend_llm.lookahead.config import LookaheadConfig
from ascend_llm.lookahead.layer import LookaheadLayer
from ascend_llm.lookahead.tree import DraftTree
from tests.lookahead.oracle import END, SHORT_TEXTS, TEXTS, logits_for, predict, read_step

MAX_ROUNDS = 3000


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    """The tensors are so small that more threads would only spin."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


class OracleRun:
    """Feeds a layer from the oracle, and checks every output after every call."""

    def __init__(self, num_slots, engine, requests, strict, texts=TEXTS, prompt_lengths=(6, 15)):
        self.rng = Random(42)
        self.layer = LookaheadLayer(LookaheadConfig(*engine), num_slots)
        self.outputs = {name: tensor.numpy() for name, tensor in vars(self.layer.outputs).items()}
        self.request_configs = [LookaheadConfig(*request) for request in requests]
        self.strict, self.prompt_lengths = strict, prompt_lengths
        self.texts = [self.rng.choice(texts) for _ in range(num_slots)]
        self.configs, self.steps = {}, {}
        self.histogram = Counter()  # steps, by the tokens they emitted

    def run(self, schedule, shuffle=False):
        """Returns the tokens emitted per step."""
        slots = self.layer.num_slots
        if schedule == "dynamic":
            triples = range(0, slots - 2, 3)
            free, waiting, quota = deque(t + i for t in triples for i in (1, 2, 0)), 2 * slots, slots // 4
        else:
            free, waiting, quota = deque([1]), {"once": 1, "twice": 2}[schedule], 1
        active = []
        for _ in range(MAX_ROUNDS):
            if len(active) < quota:
                admitted = [
                    free.popleft() for _ in range(min(self.rng.randint(0, quota), waiting, len(free)))
                ]
                self.setup(admitted)
                active, waiting = active + admitted, waiting - len(admitted)
            for slot in [slot for slot in active if self.steps[slot].tokens[0] == END]:
                assert self.text_so_far(slot) == self.texts[slot]
                active.remove(slot)
                free.append(slot)
            if shuffle:
                self.rng.shuffle(active)
            if active:
                self.step(active)
            elif not waiting:
                return sum(count * steps for count, steps in self.histogram.items()) / self.histogram.total()
        pytest.fail(f"{len(active) + waiting} requests did not finish")

    def text_so_far(self, slot):
        return bytes(self.outputs["output_ids"][slot, 0, : self.outputs["sequence_lengths"][slot]].tolist())

    def setup(self, slots):
        prompts = [self.texts[slot][: self.rng.randint(*self.prompt_lengths)] for slot in slots]
        configs = [self.rng.choice(self.request_configs) for _ in slots]
        self.layer.setup(slots, prompts, configs, END, seeds=self.rng.randrange(1000))
        for slot, prompt, config in zip(slots, prompts, configs, strict=True):
            self.configs[slot] = config
            self.check_next_step(slot)
            assert self.text_so_far(slot) == prompt
            assert self.steps[slot].mask_rows == [1]
            assert self.outputs["num_new_tokens"][slot] == 0
        if slots:
            assert all(read_step(self.outputs, slot) == step for slot, step in self.steps.items())

    def step(self, slots):
        out = self.outputs
        predictions = [predict(self.texts[slot], self.steps[slot], self.strict, self.rng) for slot in slots]
        self.layer.step(slots, logits_for(predictions, self.layer.config.max_tokens_per_step, self.rng))

        cumsum, paths = out["num_new_tokens_cumsum"].tolist(), out["paths_offsets"].tolist()
        assert cumsum[0] == 0
        assert not any(paths[cumsum[len(slots)] :])
        for index, (slot, predicted) in enumerate(zip(slots, predictions, strict=True)):
            self.check_acceptance(slot, predicted, paths[cumsum[index] : cumsum[index + 1]])
            self.check_next_step(slot)

    def check_acceptance(self, slot, predicted, path):
        out, step, ngram = self.outputs, self.steps[slot], self.configs[slot].ngram
        emitted = list(self.text_so_far(slot)[step.positions[0] + 1 :])
        nodes = [0, *(offset + 1 for offset in path)]
        assert len(emitted) == out["num_new_tokens"][slot] == len(nodes) <= ngram
        assert emitted == [predicted[node] for node in nodes]
        assert emitted == out["new_tokens"][: len(emitted), slot, 0].tolist()
        assert emitted[:-1] == [step.tokens[node] for node in nodes[1:]]
        assert END not in emitted[:-1]
        assert out["prev_draft_lengths"][slot] == len(step.tokens) - 1

        # The path is one branch, so its cache entries equal plain decoding's, and it ends only when it must.
        branch = sum(1 << node for node in nodes)
        assert step.mask_rows[nodes[-1]] == branch
        if len(emitted) < ngram and emitted[-1] != END:
            for node, token in enumerate(step.tokens):
                follows = step.mask_rows[node] == branch + (1 << node)
                assert not (follows and token == emitted[-1]), "a right guess was not accepted"
        self.histogram[len(emitted)] += 1

    def check_next_step(self, slot):
        out, text = self.outputs, self.text_so_far(slot)
        step = self.steps[slot] = read_step(out, slot)
        size = len(step.tokens)
        offsets = out["position_offsets"][slot, :size].tolist()
        assert self.texts[slot].startswith(text)
        assert size == out["generation_lengths"][slot] == out["next_draft_lengths"][slot] + 1
        assert size <= self.configs[slot].max_tokens_per_step
        assert offsets[0] == 0
        assert step.positions == [len(text) - 1 + offset for offset in offsets]

        expected, latest_at_offset = [], {-1: 0}
        for node, offset in enumerate(offsets):
            latest_at_offset[offset] = latest_at_offset[offset - 1] | 1 << node
            expected.append(latest_at_offset[offset])
        assert step.mask_rows == expected, "the mask differs from the tree"


# name: slots, schedule, engine, request, and floors for the tokens a step with the original and the strict
# oracle, a little under what was measured. None marks a request that cannot draft.
NAMED_CASES = {
    "singleOnce": (16, "once", (5, 5, 5), (3, 3, 3), (1.6, 1.3)),
    "singleTwice": (16, "twice", (7, 7, 7), (5, 5, 5), (1.7, 1.55)),
    "dynamic": (16, "dynamic", (5, 5, 5), (5, 5, 5), (1.85, 1.7)),
    "dynamicLarge": (32, "dynamic", (7, 7, 9), (6, 6, 8), (2.0, 1.9)),
    "dynamicSmall_110": (16, "twice", (1, 2, 0), (1, 2, 0), None),
    "dynamicSmall_311": (32, "dynamic", (3, 2, 1), (2, 2, 1), (1.45, 1.15)),
    "dynamicSmall_131": (32, "dynamic", (1, 3, 1), (1, 2, 1), (1.15, 1.15)),
    "dynamicSmall_113": (32, "dynamic", (1, 2, 3), (1, 2, 2), (1.25, 1.25)),
    "dynamicSmall_112110": (4, "twice", (1, 2, 1), (1, 1, 0), None),
}
both_oracles = pytest.mark.parametrize("strict", [False, True], ids=["original", "strict"])


@both_oracles
@pytest.mark.parametrize("name", NAMED_CASES)
def test_named_case(name, strict):
    slots, schedule, engine, request, floors = NAMED_CASES[name]
    tokens_per_step = OracleRun(slots, engine, [request], strict).run(schedule)
    print(f"{name}: {tokens_per_step:.2f} tokens a step")
    if floors is None:
        assert tokens_per_step == 1
    else:
        assert tokens_per_step > floors[strict], "too few drafts were accepted"


SIZES = [(1, 1), (3, 3), (5, 5), (2, 1), (3, 2), (5, 3)]  # (engine, request), for the window and the n-gram
GUESSES = [(0, 0), (3, 3), (5, 5), (1, 0), (3, 2), (5, 3)]
GRID = [
    (slots, (big_w, big_n, big_g), (w, n, g))
    for slots, (big_w, w), (big_n, n), (big_g, g) in itertools.product([4, 16], SIZES, SIZES, GUESSES)
    if LookaheadConfig.is_legal(big_w, big_n, big_g) and LookaheadConfig.is_legal(w, n, g)
]


def test_the_grid_is_whole():
    assert Counter(slots for slots, _, _ in GRID) == {4: 149, 16: 149}


@pytest.mark.parametrize(("slots", "engine", "asked"), GRID, ids=lambda value: str(value).replace(" ", ""))
def test_grid(slots, engine, asked):
    # For speed the texts are short, and each pair of settings meets one oracle at each slot count.
    tokens_per_step = OracleRun(slots, engine, [asked], strict=slots == 4, texts=SHORT_TEXTS).run("dynamic")
    if LookaheadConfig(*asked).guesses:
        assert tokens_per_step > 1


@both_oracles
def test_mixed_settings_share_steps_in_any_order(strict):
    requests = [(1, 1, 0), (1, 2, 0), (2, 2, 1), (7, 3, 0), (1, 7, 9), (4, 5, 2), (7, 7, 9)]
    assert OracleRun(16, (7, 7, 9), requests, strict).run("dynamic", shuffle=True) > 1.1


@both_oracles
def test_prompts_shorter_than_an_ngram(strict):
    run = OracleRun(8, (3, 7, 3), [(3, 7, 3)], strict, SHORT_TEXTS, prompt_lengths=(1, 5))
    assert run.run("dynamic") > 1.2


@both_oracles
def test_a_layer_that_accepts_nothing_fails(monkeypatch, strict):
    monkeypatch.setattr(DraftTree, "verify", lambda *_: [])
    with pytest.raises(AssertionError, match="a right guess was not accepted"):
        test_named_case("singleOnce", strict)


@both_oracles
def test_a_layer_that_drafts_nothing_fails(monkeypatch, strict):
    monkeypatch.setattr(DraftTree, "add_branch", lambda *_: None)
    with pytest.raises(AssertionError, match="too few drafts"):
        test_named_case("singleOnce", strict)


def test_a_layer_that_leaves_out_a_mask_bit_fails(monkeypatch):
    true_mask = DraftTree.mask

    def mask_without_the_last_parent(tree):
        mask = true_mask(tree)
        if len(tree) > 1:
            mask[-1, tree.parents[-1]] = False
        return mask

    monkeypatch.setattr(DraftTree, "mask", mask_without_the_last_parent)
    with pytest.raises(AssertionError, match="the mask differs"):
        test_named_case("singleOnce", strict=False)
