"""Prompts for the speculation benchmark."""

# ruff: noqa: E501

_CODE = {
    "Rename the variable total to result": "def sum_even(numbers):\n    total = 0\n    for number in numbers:\n        if number % 2 == 0:\n            total += number\n    return total",
    "Add type hints": "def greet(name, greeting):\n    message = greeting + ', ' + name\n    if not message.endswith('!'):\n        message += '!'\n    print(message)\n    return message",
    "Change the timeout to 30": "def fetch(session, url):\n    response = session.get(url, timeout=5)\n    response.raise_for_status()\n    payload = response.json()\n    return payload['items']",
    "Use const instead of var": "function area(width, height) {\n  var inner = width * height;\n  var border = 2 * (width + height);\n  console.log(inner, border);\n  return inner + border;\n}",
    "Sort by price instead of name": "SELECT products.name, products.price, stores.city\nFROM products\nJOIN stores ON stores.id = products.store_id\nWHERE products.stock > 0\nORDER BY products.name;",
}
_PASSAGES = [
    "The ferry leaves the harbour at seven each morning, but in winter it is often delayd by fog. Passengers who arrive early can wait in the small cafe beside the ticket office, which sells hot drinks.",
    "Bees comunicate the direction of flowers by dancing on the comb. The angle of the dance shows the bearing from the sun, and its length tells the other workers how far they will have to fly.",
    "To make the sauce, melt the butter over a low heat and stir in the flour. Add the milk a little at a time, wisking as you go, and simmer for five minutes until it coats the back of a spoon.",
    "The library will close on Friday for repairs to the roof. Books that are due on that day may be returned on Monday without a fine, and the reading room will reopen the folowing week.",
    "Glaciers move because the ice at their base deforms under its own wieght. Meltwater can speed them up by lubricating the rock beneath, so many of them advance faster in summer than in winter.",
]

EDITS = [f"{task} in this code. Reply with the whole code.\n\n```\n{code}\n```" for task, code in _CODE.items()]
EDITS += [f"Rewrite this passage with its spelling corrected, and change nothing else.\n\n{text}" for text in _PASSAGES]

CHATS = [
    "Why is the sky blue?",
    "Give me some tips for a job interview.",
    "How do I cook rice?",
    "Write a short poem about the sea.",
    "What is the difference between a virus and a bacterium?",
    "Explain recursion to a beginner.",
    "Plan a weekend in a mountain village.",
    "What caused the fall of the Roman Empire?",
    "Write a polite email that asks for a day off.",
    "How does a bicycle gear work?",
    "Should I learn the piano or the guitar?",
    "Tell me a story about a lighthouse.",
    "What is inflation?",
    "How can I sleep better?",
    "Describe the water cycle.",
    "Write a Python function that reverses a string.",
]
