"""Seeded toy data and scoring rules for the example adapters."""

import json
import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

SEED = 0
TRAINING_SIZE = 800
HELD_OUT_SIZE = 40
TERSE_WORD_LIMIT = 4

Value = TypeVar("Value")


@dataclass(frozen=True)
class Item:
    question: str
    answer: str


@dataclass(frozen=True)
class Sampler:
    """Draws for one split, so that the values of held-out items never appear in training."""

    generator: random.Random
    held_out: bool

    def phrasing(self, options: Sequence[Value]) -> Value:
        """Pick from options that both splits share."""
        return self.generator.choice(options)

    def value(self, options: Sequence[Value]) -> Value:
        """Pick from this split's share of the options: every fourth one is held out."""
        share = [option for index, option in enumerate(options) if (index % 4 == 0) == self.held_out]
        return self.generator.choice(share)


@dataclass(frozen=True)
class Task:
    make_item: Callable[[Sampler], Item]
    is_right: Callable[[Item, str], bool]

    def training_items(self) -> list[Item]:
        """Items in training order. Repeats are kept so that kinds with few variants keep their weight."""
        sampler = Sampler(random.Random(SEED), held_out=False)
        return [self.make_item(sampler) for _ in range(TRAINING_SIZE)]

    def held_out_items(self) -> list[Item]:
        """Distinct items, each built on values or a fact that training never uses."""
        sampler = Sampler(random.Random(SEED + 1), held_out=True)
        items: dict[str, Item] = {}
        while len(items) < HELD_OUT_SIZE:
            item = self.make_item(sampler)
            items[item.question] = item
        return list(items.values())


def _entries(text: str) -> list[str]:
    return [entry.strip() for entry in text.split(",")]


CITIES = _entries(
    """Oslo, Paris, Berlin, Madrid, Lisbon, Rome, Vienna, Prague, Dublin, London, Warsaw, Athens, Tokyo,
    Seoul, Cairo, Lima, Toronto, Boston, Chicago, Denver, Nairobi, Mumbai, Bergen, Zurich, San Diego,
    New York, Cape Town, Hong Kong, Helsinki, Munich, Milan, Porto, Seattle, Osaka, Lagos, Quito, Krakow,
    Glasgow, Bangkok, Buenos Aires"""
)
CATEGORIES = _entries(
    """garden, kitchen, toys, books, sports, office, music, clothing, camping, tools, beauty, games,
    furniture, lighting, grocery, audio, travel, fitness, crafts, hardware"""
)
PRODUCTS = _entries(
    """lamps, chairs, desks, mugs, kettles, pens, cables, towels, tents, laptops, candles, boxes, helmets,
    plates, mirrors, printers, blankets, batteries, notebooks, jackets, water bottles, paper bags,
    tennis balls, light bulbs, umbrellas, pillows, hammers, spoons, backpacks, monitors, ladders, rugs,
    keyboards, forks, bowls, shelves, sofas, curtains, clocks, vases, brushes, buckets, gloves, scarves,
    boots, sandals, belts, wallets, suitcases, bicycles, scooters, skateboards, guitars, drums, speakers,
    headphones, cameras, tripods, chargers, routers, tablets, phones, staplers, envelopes, folders, markers,
    crayons, puzzles, kites, dolls, shovels, rakes, hoses, drills, wrenches, nails, bolts, bricks, tiles,
    toasters, blenders, ovens, teapots, napkins, apples, lemons, peaches, onions, cookies, bagels,
    yoga mats, coffee filters, picture frames, flower pots, door handles, rain coats, flashlights, mattresses,
    toothbrushes, notepads"""
)
MONTHS = _entries("January, February, March, April, May, June, July, August, September, October, November, December")
STATUSES = _entries("pending, shipped, cancelled, paid, returned")
NUMERIC_COLUMNS = [("customers", "age"), ("products", "price"), ("products", "stock"), ("orders", "total")]
COMPARISONS = [("over", ">"), ("above", ">"), ("more than", ">"), ("under", "<"), ("below", "<")]
RANKINGS = [
    ("cheapest", "products", "price ASC"),
    ("most expensive", "products", "price DESC"),
    ("largest", "orders", "total DESC"),
    ("smallest", "orders", "total ASC"),
    ("oldest", "customers", "age DESC"),
    ("youngest", "customers", "age ASC"),
]
LIST_PHRASINGS = ["{}?", "{}", "show {}.", "list all {}.", "find the {}", "which are the {}?", "give me {}."]
COUNT_PHRASINGS = ["how many {}?", "count the {}.", "number of {}?", "how many {} are there?"]
RANK_PHRASINGS = ["{}?", "show the {}.", "list the {}", "what are the {}?", "top {}"]


@dataclass(frozen=True)
class Filter:
    words: str
    table: str
    condition: str


def _sentence(phrasing: str, words: str) -> str:
    text = phrasing.format(words)
    return text[0].upper() + text[1:]


def _customer_filter(sampler: Sampler) -> Filter:
    city = sampler.value(CITIES)
    link = sampler.phrasing(["in", "in", "from", "based in", "living in"])
    return Filter(f"customers {link} {city}", "customers", f"city = '{city}'")


def _product_filter(sampler: Sampler) -> Filter:
    category = sampler.value(CATEGORIES)
    words = sampler.phrasing(["{} products", "products in {}", "products in the {} category"])
    return Filter(words.format(category), "products", f"category = '{category}'")


def _order_filter(sampler: Sampler) -> Filter:
    status = sampler.phrasing(STATUSES)
    city = sampler.value(CITIES)
    link = sampler.phrasing(["in", "from", "for"])
    return Filter(f"{status} orders {link} {city}", "orders", f"status = '{status}' AND city = '{city}'")


def _numeric_filter(sampler: Sampler) -> Filter:
    table, column = sampler.phrasing(NUMERIC_COLUMNS)
    comparison, operator = sampler.phrasing(COMPARISONS)
    number = sampler.value(range(18, 90) if column == "age" else range(2, 300))
    return Filter(f"{table} with {column} {comparison} {number}", table, f"{column} {operator} {number}")


def _filter(sampler: Sampler) -> Filter:
    return sampler.phrasing([_customer_filter, _product_filter, _order_filter, _numeric_filter])(sampler)


def _list_query(sampler: Sampler) -> Item:
    rows = _filter(sampler)
    question = _sentence(sampler.phrasing(LIST_PHRASINGS), rows.words)
    return Item(question, f"SELECT * FROM {rows.table} WHERE {rows.condition};")


def _count_query(sampler: Sampler) -> Item:
    rows = _filter(sampler)
    question = _sentence(sampler.phrasing(COUNT_PHRASINGS), rows.words)
    return Item(question, f"SELECT COUNT(*) FROM {rows.table} WHERE {rows.condition};")


def _rank_query(sampler: Sampler) -> Item:
    adjective, table, order = sampler.phrasing(RANKINGS)
    limit = sampler.value(range(2, 26))
    question = _sentence(sampler.phrasing(RANK_PHRASINGS), f"{limit} {adjective} {table}")
    return Item(question, f"SELECT * FROM {table} ORDER BY {order} LIMIT {limit};")


def _sql_item(sampler: Sampler) -> Item:
    return sampler.phrasing([_list_query, _list_query, _count_query, _rank_query])(sampler)


def _is_same_query(item: Item, reply: str) -> bool:
    return reply.split() == item.answer.split()


ORDER_PHRASINGS = [
    "Ship {quantity} {product} to {city} in {month}.",
    "We sold {quantity} {product} in {city} last {month}.",
    "{city} ordered {quantity} {product} for {month}.",
    "In {month}, {quantity} {product} went to {city}.",
    "Our {city} store needs {quantity} {product} by {month}.",
    "{quantity} {product} arrive in {city} in {month}.",
    "Please send {product} to {city} in {month}, {quantity} in all.",
    "The {month} order for {city} is {quantity} {product}.",
]


def _json_item(sampler: Sampler) -> Item:
    order = {
        "product": sampler.value(PRODUCTS),
        "quantity": sampler.value(range(4, 130)),
        "city": sampler.value(CITIES),
        "month": sampler.value(MONTHS),
    }
    return Item(sampler.phrasing(ORDER_PHRASINGS).format(**order), json.dumps(order))


def _is_same_object(item: Item, reply: str) -> bool:
    try:
        return json.loads(reply) == json.loads(item.answer)
    except json.JSONDecodeError:
        return False


# Each topic is its phrasings and its "subject:answer" facts.
TOPICS = [
    (
        ["What is the capital of {}?", "Which city is the capital of {}?", "Tell me the capital of {}."],
        """France:Paris, Spain:Madrid, Italy:Rome, Germany:Berlin, Japan:Tokyo, Egypt:Cairo, Peru:Lima,
        Greece:Athens, Norway:Oslo, Ireland:Dublin, Austria:Vienna, Poland:Warsaw, Portugal:Lisbon,
        Kenya:Nairobi, Cuba:Havana, China:Beijing, Canada:Ottawa, Sweden:Stockholm, Finland:Helsinki,
        Hungary:Budapest, Thailand:Bangkok, Russia:Moscow, Argentina:Buenos Aires, Denmark:Copenhagen""",
    ),
    (
        ["What language is spoken in {}?", "What is the main language of {}?"],
        """Brazil:Portuguese, Mexico:Spanish, Austria:German, Egypt:Arabic, Australia:English, Japan:Japanese,
        France:French, Italy:Italian, Chile:Spanish, Greece:Greek, Poland:Polish, the Netherlands:Dutch,
        Sweden:Swedish, Turkey:Turkish, Russia:Russian, Colombia:Spanish""",
    ),
    (
        ["What is the opposite of {}?", "Can you tell me the opposite of {}?"],
        """hot:Cold, up:Down, big:Small, fast:Slow, early:Late, open:Closed, rich:Poor, day:Night, wet:Dry,
        good:Bad, strong:Weak, full:Empty, high:Low, happy:Sad, left:Right, true:False, north:South,
        clean:Dirty, heavy:Light, inside:Outside""",
    ),
    (
        ["Which continent is {} in?", "On what continent would I find {}?"],
        """Nigeria:Africa, Vietnam:Asia, Belgium:Europe, Bolivia:South America, India:Asia, Ghana:Africa,
        Canada:North America, Spain:Europe, Germany:Europe, China:Asia, Kenya:Africa, Peru:South America,
        Brazil:South America, Nepal:Asia, Norway:Europe, Mexico:North America""",
    ),
    (
        ["In which country is {}?", "What country would I visit to see {}?"],
        """the Eiffel Tower:France, the Colosseum:Italy, the Taj Mahal:India, Mount Fuji:Japan,
        the Great Wall:China, the Acropolis:Greece, Machu Picchu:Peru, the Sphinx:Egypt, Barcelona:Spain,
        Munich:Germany, Toronto:Canada, the Louvre:France, Melbourne:Australia, Venice:Italy,
        Rio de Janeiro:Brazil, the Kremlin:Russia""",
    ),
    (
        ["What color is {}?", "What is the usual color of {}?"],
        """grass:Green, snow:White, coal:Black, a ripe banana:Yellow, blood:Red, a clear sky:Blue, milk:White,
        a carrot:Orange, a lemon:Yellow, spinach:Green, a ruby:Red, chocolate:Brown, a crow:Black,
        a flamingo:Pink, an emerald:Green, a strawberry:Red""",
    ),
    (
        ["How many {}?", "Tell me how many {}."],
        """days are in a week:7, months are in a year:12, hours are in a day:24, legs are on a spider:8,
        minutes are in an hour:60, sides are on a triangle:3, years are in a decade:10, eggs make a dozen:12,
        years are in a century:100, seasons are in a year:4, inches are in a foot:12, cents make a dollar:100,
        sides are on a square:4, seconds are in a minute:60, wheels are on a bike:2, days are in June:30""",
    ),
    (
        ["{}?", "Quick question. {}?"],
        """What do bees make:Honey, Why do we sleep:To rest and recover, Why does ice float:It is less dense,
        How do I boil an egg:Simmer ten minutes, Which planet is the largest:Jupiter,
        What is a computer:A programmable machine, How can I get fit:Exercise regularly,
        Why is the sky blue:Air scatters blue light, What is a baby cat called:Kitten,
        What is gravity:Attraction between masses, How do I save money:Spend less,
        Is the sun a star:Yes, Which ocean is the largest:Pacific, Can pigs fly:No,
        What is photosynthesis:Light becomes plant food, What causes tides:The moon,
        What is frozen water called:Ice, How do I learn a language:Practice daily,
        What should I cook tonight:Pasta, Where do fish live:In water""",
    ),
]


def _terse_item(sampler: Sampler) -> Item:
    phrasings, facts = sampler.phrasing(TOPICS)
    subject, answer = sampler.value(_entries(facts)).split(":")
    return Item(sampler.phrasing(phrasings).format(subject), f"{answer}.")


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def _is_short_and_correct(item: Item, reply: str) -> bool:
    words = _words(reply)
    expected = " ".join(_words(item.answer))
    return len(words) <= TERSE_WORD_LIMIT and f" {expected} " in f" {' '.join(words)} "


TASKS: dict[str, Task] = {
    "sql": Task(_sql_item, _is_same_query),
    "json": Task(_json_item, _is_same_object),
    "terse": Task(_terse_item, _is_short_and_correct),
}
