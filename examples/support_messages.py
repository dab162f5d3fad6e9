"""Made-up messages to a shop's support desk, each with the team that should get it.

The sentences and their labels are model-written. No held-out sentence, product or greeting is in training.
"""

import random

SENTENCES = {
    "account": [
        "I forgot my password.",
        "How do I change the email address on my profile?",
        "My account is locked after three tries.",
        "Please delete my account and all my data.",
        "Someone else has signed in as me.",
        "I lost the phone that gets my sign-in codes.",
        "Can I pick a different username?",
        "I have two profiles and want to merge them.",
        "How do I turn on two-factor authentication?",
        "My name is misspelt in my profile.",
        "I want to add a colleague as a user.",
        "Stop sending me the newsletter.",
        "I can't remember which email I registered with.",
        "How do I close my membership for good?",
        "I think my login was stolen.",
        "Where can I update my phone number?",
        "I need a link to reset my passphrase.",
    ],
    "billing": [
        "I was charged twice for the {product}.",
        "Can I have an invoice for the {product}?",
        "My card was declined.",
        "When will I get my refund for the {product}?",
        "The price on the receipt is too high.",
        "Can I pay for the {product} in instalments?",
        "Why is there an extra fee this month?",
        "My discount code was not applied.",
        "The VAT on my bill is wrong.",
        "Do you take bank transfers?",
        "There is a payment on my statement that I don't recognise.",
        "The {product} is cheaper now, so I want the difference back.",
        "You took 40 euros too much from me.",
        "I need a receipt with my company's tax number.",
        "I returned the {product} but have not seen the money.",
        "Can I switch from credit card to direct debit?",
        "The total was more than the {product} should cost.",
    ],
    "delivery": [
        "Where is my {product}?",
        "The parcel has not arrived.",
        "The tracking number has shown nothing for a week.",
        "Can you send the {product} to another address?",
        "The courier left my {product} with a neighbour.",
        "Do you ship to Norway?",
        "I need the {product} by Friday. Will it come in time?",
        "It says delivered, but nothing is at my door.",
        "My package is stuck in customs.",
        "Nobody was home when the driver came.",
        "How long does shipping take?",
        "Has my order left the warehouse yet?",
        "I ordered the {product} two weeks ago and am still waiting.",
        "The postman took my box to the wrong street.",
        "Can I collect the {product} from a pickup point?",
        "When will you dispatch the {product}?",
        "The shipment seems to be lost.",
    ],
    "fault": [
        "The {product} won't turn on.",
        "My {product} stopped working after a day.",
        "The {product} makes a loud buzzing noise.",
        "There is a crack in the {product}.",
        "The {product} gets very hot.",
        "A button fell off my {product}.",
        "The battery of the {product} dies in minutes.",
        "The {product} keeps switching itself off.",
        "My {product} shows error E4.",
        "The {product} is broken.",
        "Smoke came out of the {product}.",
        "The display on the {product} flickers.",
        "The {product} does nothing when I plug it in.",
        "The cable of my {product} has come loose.",
        "My new {product} is defective.",
        "The {product} rattles and smells burnt.",
        "Half of the lights on the {product} are dead.",
    ],
}
LABELS = list(SENTENCES)
HELD_OUT_SENTENCES = 5  # the last of each label

PRODUCTS = ["lamp", "kettle", "printer", "speaker", "toaster", "monitor", "fan", "drill"]
OPENINGS = ["", "", "Hi. ", "Hello, team. ", "Urgent: ", "Quick one. "]
HELD_OUT_PRODUCTS = ["blender", "projector", "heater"]
HELD_OUT_OPENINGS = ["", "Good morning. "]


def training_messages(count: int) -> list[tuple[str, str]]:
    """Each is a text and its label. The labels take turns."""
    generator = random.Random(0)
    messages = []
    for index in range(count):
        label = LABELS[index % len(LABELS)]
        sentence = generator.choice(SENTENCES[label][:-HELD_OUT_SENTENCES])
        text = generator.choice(OPENINGS) + sentence.format(product=generator.choice(PRODUCTS))
        if generator.random() < 0.25:  # as people type in a hurry
            text = text.lower().rstrip(".?")
        messages.append((text, label))
    return messages


def held_out_messages() -> list[tuple[str, str]]:
    generator = random.Random(1)
    messages = []
    for opening in HELD_OUT_OPENINGS:
        for index in range(-HELD_OUT_SENTENCES, 0):
            for label in LABELS:
                sentence = SENTENCES[label][index].format(product=generator.choice(HELD_OUT_PRODUCTS))
                messages.append((opening + sentence, label))
    return messages
