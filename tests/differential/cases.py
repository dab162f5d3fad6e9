"""Draws a case from a seed: a model, an engine's options, and a history. It is plain data, and prints readably."""

import random
from dataclasses import dataclass, field, replace

from differential.families import FAMILIES, Family

CLASSIFIERS = {"classifier": 3, "reward": 1}  # with their numbers of labels
BLENDABLE = ["plain", "rslora", "experts"]
KINDS = [*BLENDABLE, "dora", "saved", "tables", "activated", *CLASSIFIERS]
INVOCATION = "~|"
IMAGE = "<image>"
DOCUMENTS = ["".join(random.Random(seed).choices("ABCDEFGHIJKLMNOPQRSTUVWXYZ", k=640)) for seed in range(2)]
QUESTIONS = ["?", " and the fox?", " Why not?", " 12345 12345 12345 123"]
CONSTRAINTS = [
    {"choice": ["the lazy dog", "the lazy fox", "sun"]},
    {"regex": "(ab|[0-9]{2}){3,12}"},
    {"json_schema": {"type": "array", "items": {"enum": ["fox", "dog", 7]}, "minItems": 2}},
]
_MOST_TURNS = 3  # so that a chat fits the context


@dataclass(frozen=True)
class Piece:
    """The start of a document."""

    document: int
    length: int

    def __str__(self):
        return DOCUMENTS[self.document][: self.length]

    def __repr__(self):
        return f"DOCUMENTS[{self.document}][:{self.length}]"


@dataclass(frozen=True)
class Ask:
    """A request. One that `follows` another has that one's prompt and answer before its own."""

    number: int
    task: str
    prompt: tuple[Piece | str, ...]
    images: tuple[int, ...]
    follows: int | None
    adapter: str | dict[str, float] | None  # as it is named in the request
    kind: str | dict[str, float] | None  # what that name means when the request is made
    settings: dict


@dataclass(frozen=True)
class Steps:
    count: int


@dataclass(frozen=True)
class Cancel:
    number: int


@dataclass(frozen=True)
class Load:
    name: str
    kind: str


@dataclass(frozen=True)
class Unload:
    name: str


@dataclass(frozen=True)
class ClearCache:
    pass


@dataclass(frozen=True)
class Case:
    seed: int
    family: Family
    checkpoint: str | None  # quantised files
    weights: dict  # the options that change answers, which the cold engine has too
    options: dict  # those that must not
    room: float  # the size of the KV cache, in lengths of the longest request
    drafter: str  # off, ngram, or a draft model: itself, a noisy copy, or a stranger of another family
    has_draft_adapters: bool
    evicts_adapters: bool
    history: list = field(default_factory=list)

    @property
    def asks(self):
        return [each for each in self.history if isinstance(each, Ask)]

    @property
    def kinds(self):
        return {each.kind for each in self.history if isinstance(each, Load)}

    @property
    def is_exact(self):
        """Only the compiled backend promises the same bits in any batch."""
        return self.weights.get("backend") == "cpu"

    @property
    def is_timed(self):
        """Whether steps differ from run to run: adapters are read in the background, or drafts go by the clock."""
        return self.evicts_adapters or (self.drafter != "off" and self.options["speculative_tokens"] is None)

    def __str__(self):
        lines = [f"Seed {self.seed}: {self.family.name}. To run it alone: make test-differential SEED={self.seed}"]
        lines += [
            f"  {name} = {value}" for name, value in vars(self).items() if name not in ("seed", "family", "history")
        ]
        return "\n".join(lines + [f"    {each}" for each in self.history])


def seeds_of(family, count):
    """The families take turns, so that a run can keep one model at a time."""
    return range(FAMILIES.index(family), count * len(FAMILIES), len(FAMILIES))


def draw(seed):
    chance = random.Random(seed)
    family = FAMILIES[seed % len(FAMILIES)]
    checkpoint = chance.choice([None, *family.checkpoints])
    drafters = ["off", "ngram", "ngram", "itself", "itself", "noisy", "noisy"]
    if "images" not in family.traits:  # which brings other tokens
        drafters.append("stranger")
    drafter = "off" if "own_cache" in family.traits else chance.choice(drafters)
    weights = _draw_weights(chance, family, checkpoint)
    options = {
        "prefix_caching": chance.random() < 0.9,
        "max_batch_tokens": chance.choice(
            [3, 7, 16, 23, 37, 64, 256] if weights.get("backend") == "cpu" else [23, 64, 256]
        ),
        "speculative_tokens": None if drafter == "off" else chance.choice([None, 1, 2, 3, 4, 7, 19]),
    }
    if weights.get("backend") == "cpu":
        options["threads"] = chance.choice([1, 1, 1, 1, 2, 3])
    if "images" in family.traits:
        options["image_cache_memory"] = chance.choice([None, 1, 30_000])
    room = chance.choice([1, 1, 1, 1.2, 1.5, 8])
    has_draft_adapters = drafter in ("itself", "noisy") and chance.random() < 0.7
    case = Case(seed, family, checkpoint, weights, options, room, drafter, has_draft_adapters, chance.random() < 0.12)
    return replace(case, history=_Writer(chance, case).history())


def _draw_weights(chance, family, checkpoint):
    roundings = [None] if checkpoint else [None, None, None, "int8", "nf4"]
    if "experts" in family.traits and not checkpoint:
        roundings.append("nf4-experts")
    quantize = chance.choice(roundings)
    # In torch, 16 bits would round differently in each batch, and choose other tokens.
    in_torch = {"dtype": "float32", "quantize": None if quantize == "int8" else quantize}
    if "foreign" in family.traits:
        return in_torch
    if chance.random() < 0.05:
        return in_torch | {"backend": "reference"}
    dtype = "bfloat16" if quantize == "int8" else chance.choice(["float32", "bfloat16"])
    return {"dtype": dtype, "quantize": quantize, "backend": "cpu"}


class _Writer:
    """Writes a history. It has few documents, images and adapters, so that requests meet in the caches."""

    def __init__(self, chance, case):
        self.chance = chance
        self.has_images = "images" in case.family.traits
        self.requests = chance.randint(8, 13) if case.is_exact else 6  # torch is slow
        kinds = [kind for kind in KINDS if kind != "experts" or "experts" in case.family.traits]
        self.kinds = chance.sample(kinds, 3)
        self.longest_document = chance.choice([20, 20, 40, 90, 160, 600] if case.is_exact else [20, 60])
        self.answer_lengths = [1, 3, 9, 17, 26, 35] if case.is_exact else [1, 9, 17]
        if self.longest_document < 30:  # short prompts with long answers outgrow the cache, and are preempted
            self.answer_lengths = [35, 50] if case.is_exact else [26, 35]
        self.openings = [self._opening() for _ in range(2)]
        self.meanings = {}  # of the names that are loaded
        self.asks = []

    def history(self):
        chance = self.chance
        history = [self._load("a"), self._load("b")]
        while len(self.asks) < self.requests:
            roll = chance.random()
            if roll < 0.5 or not self.asks:
                history.append(self._ask())
            elif roll < 0.78:
                history.append(Steps(chance.choice([1, 1, 2, 3, 5, 8, 13, 60])))
            elif roll < 0.85:
                history.append(Cancel(chance.choice(self.asks[-3:]).number))
            elif roll < 0.96:
                history.append(self._load(chance.choice("ab")))
            elif roll < 0.985 and self.meanings:
                history.append(Unload(self.meanings.popitem()[0]))
            else:
                history.append(ClearCache())
        return history

    def _load(self, name):
        self.meanings[name] = self.chance.choice([kind for kind in self.kinds if kind != self.meanings.get(name)])
        return Load(name, self.meanings[name])

    def _opening(self):
        """Text and images in turn. A number stands for an image."""
        chance = self.chance
        images = [chance.randrange(3) for _ in range(chance.choice([1, 1, 2]))] if self.has_images else []
        share = self.longest_document // (1 + len(images))
        parts = [Piece(0, chance.randint(0 if images else share // 2, share))]
        for image in images:
            parts += [image, Piece(1, chance.randint(1, share))]
        return parts

    def _prompt(self):
        """An opening, which is often cut short or has another image."""
        chance = self.chance
        parts = list(chance.choice(self.openings))
        roll = chance.random()
        if roll < 0.3:
            parts = parts[: chance.randrange(0, len(parts), 2) + 1]
            parts[-1] = replace(parts[-1], length=chance.randint(0, parts[-1].length))
        elif roll < 0.5 and self.has_images:
            place = chance.randrange(1, len(parts), 2)
            parts[place] = 1 if parts[place] == 0 else 0
        images = tuple(part for part in parts if isinstance(part, int))
        return [IMAGE if isinstance(part, int) else part for part in parts], images

    def _adapter(self):
        chance, meanings = self.chance, self.meanings
        if len(set(meanings.values()) & set(BLENDABLE)) == 2 and chance.random() < 0.4:
            blend = {name: chance.choice([0.5, -1.0]) for name in meanings}
            return blend, {meanings[name]: weight for name, weight in blend.items()}
        name = chance.choice([None, *meanings])
        return name, meanings.get(name)

    def _ask(self):
        chance = self.chance
        adapter, kind = self._adapter()
        answered = [ask for ask in self.asks if ask.task == "generate" and self._turns(ask) < _MOST_TURNS]
        earlier = chance.choice(answered) if answered and chance.random() < 0.3 else None
        if earlier and isinstance(earlier.adapter, str | None) and self.meanings.get(earlier.adapter) == earlier.kind:
            adapter, kind = (earlier.adapter, earlier.kind) if earlier.kind else (None, None)
        prompt, images = ([], earlier.images) if earlier else self._prompt()
        if "activated" in self.kinds and chance.random() < 0.8:
            prompt.insert(chance.choice([len(prompt), len(prompt), chance.randint(0, len(prompt))]), INVOCATION)
        prompt.append(chance.choice(QUESTIONS))

        if kind in list(CLASSIFIERS):
            task = "classify"
        else:
            task = chance.choices(["generate", "score", "embed"], [7, 1, 0 if kind == "activated" else 1.5])[0]
        settings = self._settings(task)
        if chance.random() < 0.07:
            settings["cache_salt"] = "salt"
        follows = earlier.number if earlier else None
        self.asks.append(Ask(len(self.asks), task, tuple(prompt), images, follows, adapter, kind, settings))
        return self.asks[-1]

    def _turns(self, ask):
        return 1 if ask.follows is None else 1 + self._turns(self.asks[ask.follows])

    def _settings(self, task):
        chance = self.chance
        if task == "classify":
            return {}
        if task == "embed":
            return {"pooling": chance.choice(["last", "mean"])}
        if task == "score":
            return {"max_tokens": 0, "prompt_logprobs": True}
        settings = {"max_tokens": chance.choice(self.answer_lengths), "logprobs": True, "seed": chance.randrange(3)}
        for share, extra in [
            (0.5, {"temperature": 1.0}),
            (0.15, {"top_p": 0.8, "top_k": 20}),
            (0.5, {"logit_bias": {5: 7.0, 6: 7.0}}),  # which makes answers repeat, and so be guessed
            (0.15, {"repetition_penalty": 0.6}),
            (0.15, {"presence_penalty": 0.5, "frequency_penalty": 0.1}),
            (0.1, {"stop": "e"}),
            (0.1, {"prompt_logprobs": True}),
            (0.1, {"top_logprobs": 2}),
            (0.05, {"logprobs_mode": "processed_logprobs"}),
            (0.15, {"n": chance.randint(2, 3)}),
            (0.15, chance.choice(CONSTRAINTS)),
        ]:
            if chance.random() < share:
                settings |= extra
        return settings
